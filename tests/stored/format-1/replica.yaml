# On what it was not fitted to, the simulated replica's latencies are off by a median 18.4%.
format: 1
simulator:
  max_model_len: 131072
  max_num_seqs: 2
  max_num_batched_tokens: 2048
  timing:
    front_end_ms: 12.246
    overhead_ms: 13.843
    weights_ms: 0.23335
    chunk_ms: 16.341
    token_us: 26.098
    request_us: 7534.4
    pair_ns: 3.3104
    kv_read_ns: 61.777
