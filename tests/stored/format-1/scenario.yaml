format: 1
name: stored
duration: 20s
clients:
  - {name: chat, rate: 3, input_tokens: {distribution: uniform, min: 50, max: 400}, output_tokens: 6}
  - {name: batch, rate: 1, arrivals: constant, input_tokens: 900, output_tokens: 3, stream: false}
slo: [ttft:p90=200ms]
simulator: {gpu: l40s, max_num_seqs: 2}
search: {effort: quick, step_requests: 40, step_duration: 2s}
