# yaml-language-server: $schema=../docs/scenario.schema.json
format: 1
name: long-outputs
description: Reasoning and long-form writing, so decode and the KV cache dominate.
assumptions:
  - Answers are about six times as long as prompts, and users read along as they stream.
  - The figures are illustrative. Replace them with those of your own traffic, or use `replayer fit`.
duration: 20m
slo: [ttft:p99=2s, tpot:p99=50ms]
clients:
  - name: writing
    rate: 0.5
    input_tokens: {distribution: lognormal, median: 250, sigma: 0.6, min: 50, max: 2000}
    output_tokens: {distribution: lognormal, median: 1500, sigma: 0.6, min: 200, max: 6000}
