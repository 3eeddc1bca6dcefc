# yaml-language-server: $schema=../docs/scenario.schema.json
format: 1
name: coding
description: Inline completions beside a coding chat.
assumptions:
  - Completions come in bursts of typing, share 60% of their context with one of 20 open files, and a third are abandoned.
  - The figures are illustrative. Replace them with those of your own traffic, or use `replayer fit`.
duration: 5m
clients:
  - name: completions
    rate: 4
    arrivals: weibull
    cv: 2
    input_tokens: {distribution: lognormal, median: 1500, sigma: 0.6, min: 200, max: 7000}
    output_tokens: {distribution: lognormal, median: 15, sigma: 0.8, min: 2, max: 200}
    hit_rate: 60%
    prefix_groups: 20
    cancel: 33%
    slo: [ttft:p95=500ms]
  - name: chat
    rate: 1
    input_tokens: {distribution: lognormal, median: 2500, sigma: 0.6, min: 200, max: 12000}
    output_tokens: {distribution: lognormal, median: 350, sigma: 0.6, min: 20, max: 1500}
    slo: [ttft:p95=2s, tpot:p95=50ms]
