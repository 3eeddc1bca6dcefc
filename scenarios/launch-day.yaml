# yaml-language-server: $schema=../docs/scenario.schema.json
format: 1
name: launch-day
description: Steady traffic, and a launch that multiplies new users tenfold for a minute.
assumptions:
  - Only the new users surge.
  - They give up after 5 s without a token, and try three times in all.
  - The figures are illustrative. Replace them with those of your own traffic, or use `replayer fit`.
duration: 8m
peak: {factor: 10, start: 2m, ramp: 30s, hold: 1m, decay: 1m, clients: [new-users]}
slo: [ttft:p99=2s, errors=1%]
clients:
  - name: regulars
    rate: 4
    input_tokens: &prompt {distribution: lognormal, median: 700, sigma: 0.7, min: 50, max: 6000}
    output_tokens: &answer {distribution: lognormal, median: 180, sigma: 0.6, min: 10, max: 1000}
  - name: new-users
    rate: 3
    input_tokens: *prompt
    output_tokens: *answer
    retry: {attempts: 3, patience: 5s, backoff: 1s}
