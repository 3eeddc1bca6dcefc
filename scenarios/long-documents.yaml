# yaml-language-server: $schema=../docs/scenario.schema.json
format: 1
name: long-documents
description: Summaries of long documents, so prefill dominates.
assumptions:
  - Documents come in bursts, have a heavy tail of up to 30,000 tokens, and are never sent twice.
  - The figures are illustrative. Replace them with those of your own traffic, or use `replayer fit`.
duration: 20m
slo: [ttft:p99=8s, e2e:p99=60s]
clients:
  - name: documents
    rate: 0.5
    arrivals: gamma
    cv: 1.5
    input_tokens:
      {distribution: pareto-lognormal, median: 5000, sigma: 0.5, tail_share: 0.1, tail_from: 12000, alpha: 2.5, max: 30000}
    output_tokens: {distribution: normal, mean: 300, sigma: 80, min: 50, max: 800}
