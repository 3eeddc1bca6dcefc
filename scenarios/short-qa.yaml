# yaml-language-server: $schema=../docs/scenario.schema.json
format: 1
name: short-qa
description: Short questions with short answers.
assumptions:
  - Arrivals are independent, and every prompt opens with the same 100 tokens.
  - The figures are illustrative. Replace them with those of your own traffic, or use `replayer fit`.
duration: 5m
slo: [ttft:p99=500ms, e2e:p99=8s]
clients:
  - name: questions
    rate: 5
    input_tokens: {distribution: lognormal, median: 250, sigma: 0.5, min: 120, max: 2000}
    output_tokens: {distribution: lognormal, median: 80, sigma: 0.6, min: 5, max: 500}
    system_prompt_tokens: 100
