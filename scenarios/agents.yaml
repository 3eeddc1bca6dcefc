# yaml-language-server: $schema=../docs/scenario.schema.json
format: 1
name: agents
description: Agents that call tools over many turns.
assumptions:
  - Each turn carries the whole history, and follows the last answer after a tool call of about 2 s.
  - All agents share 3,000 tokens of instructions.
  - The figures are illustrative. Replace them with those of your own traffic, or use `replayer fit`.
duration: 10m
slo: [ttft:p99=2s, e2e:p99=30s]
clients:
  - name: agents
    rate: 0.2  # conversations a second
    input_tokens: {distribution: lognormal, median: 400, sigma: 0.7, min: 30, max: 1500}
    output_tokens: {distribution: lognormal, median: 120, sigma: 0.6, min: 10, max: 500}
    system_prompt_tokens: 3000
    session:
      turns: {distribution: uniform, min: 3, max: 12}
      first_input_tokens: {distribution: uniform, min: 3200, max: 4500}
      think_time: 2s
      think_cv: 1
