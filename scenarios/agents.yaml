# yaml-language-server: $schema=../docs/scenario.schema.json
format: 1
name: agents
description: Agents that call tools over many steps, and start sub-agents in parallel.
assumptions:
  - Each step carries the whole history, and follows the last answer after a tool call of about 2 s.
  - One step in ten starts two to four sub-agents, each with a context of its own, and waits for them all.
  - All agents share 3,000 tokens of instructions. A context that would pass 24,000 tokens is compacted to 6,000.
  - The figures are illustrative. Replace them with those of your own traffic, or replay a trace of it.
duration: 10m
slo: [ttft:p99=2s, task:p95=90s]
clients:
  - name: agents
    rate: 0.2  # tasks a second
    input_tokens: {distribution: lognormal, median: 700, sigma: 0.9, min: 30, max: 6000}  # that each step adds
    output_tokens: {distribution: lognormal, median: 120, sigma: 0.6, min: 10, max: 500}
    system_prompt_tokens: 3000
    agent:
      steps: {distribution: uniform, min: 3, max: 14}
      first_input_tokens: {distribution: uniform, min: 3200, max: 4500}
      tool_time: 2s
      tool_cv: 1
      sub_agents:
        chance: 0.1
        fan_out: {distribution: uniform, min: 2, max: 4}
        steps: {distribution: uniform, min: 2, max: 4}
      compact_at_tokens: 24000
      compact_to_tokens: 6000
