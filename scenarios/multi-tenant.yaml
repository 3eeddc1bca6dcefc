# yaml-language-server: $schema=../docs/scenario.schema.json
format: 1
name: multi-tenant
description: Three tenants with different traffic, priorities and SLOs.
assumptions:
  - One tenant sends most of the bursts and most of the tokens.
  - Priorities count only if the server schedules by them.
  - The figures are illustrative. Replace them with those of your own traffic, or use `replayer fit`.
duration: 10m
clients:
  - name: support
    rate: 4
    priority: high
    input_tokens: {distribution: lognormal, median: 500, sigma: 0.6, min: 50, max: 4000}
    output_tokens: {distribution: lognormal, median: 120, sigma: 0.5, min: 10, max: 600}
    slo: [ttft:p99=800ms, e2e:p99=12s]
  - name: risk-review
    rate: 1
    arrivals: gamma
    cv: 2.5
    input_tokens: {distribution: lognormal, median: 5000, sigma: 0.4, min: 1000, max: 14000}
    output_tokens: {distribution: normal, mean: 600, sigma: 150, min: 100, max: 1200}
    slo: [ttft:p95=5s, e2e:p95=60s]
  - name: tagging
    rate: 3
    arrivals: constant
    priority: low
    stream: false
    input_tokens: {distribution: zipf, exponent: 0.8, min: 100, max: 1500}
    output_tokens: 8
    slo: [e2e:p95=10s]
