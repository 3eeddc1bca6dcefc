# replayer compare bake-off: shortlist accelerators with no hardware.
name: bake-off
description: An 8B model on four accelerators, for chat with some long documents.
assumptions:
  - The prices are examples. Replace them with your own quotes.
  - Nine requests in ten are chat turns, and one in ten brings a document.

duration: 5m
clients:
  - name: chat
    rate: 4.5
    input_tokens: {distribution: lognormal, median: 400, sigma: 0.7, max: 4000}
    output_tokens: {distribution: lognormal, median: 150, sigma: 0.6, max: 600}
  - name: documents
    rate: 0.5
    input_tokens: {distribution: lognormal, median: 2500, sigma: 0.4, max: 6000}
    output_tokens: {distribution: lognormal, median: 120, sigma: 0.5, max: 400}

slo:
  - ttft:p99=1500ms
  - tpot:p99=80ms

simulator:
  model: llama-3.1-8b

# Enough for a shortlist. To part those that are too close to call, measure them.
search:
  effort: quick

# For a real server, write `url: http://host:8000` in place of `simulator`.
candidates:
  - {name: L40S, simulator: {gpu: l40s}, labels: {price: 1.00}}
  - {name: A100, simulator: {gpu: a100}, labels: {price: 1.50}}
  - {name: H100, simulator: {gpu: h100}, labels: {price: 3.00}}
  - {name: H100 FP8, simulator: {gpu: h100, quantization: fp8}, labels: {price: 3.00}}
