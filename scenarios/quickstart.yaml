# yaml-language-server: $schema=../docs/scenario.schema.json
format: 1
name: quickstart
description: Three generated clients share a small model. The figures are illustrative, not fitted to real traffic.
duration: 1m

clients:
  - name: chat
    rate: 24
    input_tokens: {distribution: lognormal, median: 300, sigma: 0.5, min: 20, max: 1000}
    output_tokens: {distribution: uniform, min: 20, max: 60}

  - name: documents
    rate: 4
    arrivals: gamma
    cv: 1.5
    input_tokens: {distribution: uniform, min: 1000, max: 2000}
    output_tokens: {distribution: uniform, min: 30, max: 60}

  - name: classifier
    rate: 12
    arrivals: constant
    input_tokens: {distribution: uniform, min: 100, max: 400}
    output_tokens: 4
    stream: false

slo:
  - ttft:p99=250ms
  - e2e:p99=1s

# Used only when no --url is given.
simulator:
  model: llama-3.2-1b
  gpu: h100
  max_num_seqs: 24

# This keeps the demo to a minute. For a real server, leave it out.
search:
  budget: 1m
