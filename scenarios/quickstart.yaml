# yaml-language-server: $schema=../docs/scenario.schema.json
format: 1
name: quickstart
description: Three generated clients share a server. The figures are illustrative, not fitted to any real traffic.
duration: 1m

clients:
  - name: chat
    rate: 6
    input_tokens: {distribution: lognormal, median: 500, sigma: 0.7, min: 20, max: 4000}
    output_tokens: {distribution: lognormal, median: 80, sigma: 0.6, min: 5, max: 300}

  - name: documents
    rate: 1
    arrivals: gamma
    cv: 2
    input_tokens: {distribution: lognormal, median: 3000, sigma: 0.4, min: 1000, max: 7000}
    output_tokens: {distribution: uniform, min: 50, max: 200}

  - name: classifier
    rate: 3
    arrivals: constant
    input_tokens: {distribution: uniform, min: 100, max: 400}
    output_tokens: 4
    stream: false
