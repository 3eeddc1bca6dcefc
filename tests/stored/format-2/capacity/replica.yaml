# Fitted by `replayer capacity`. It holds near the lengths and loads that were measured.
format: 1
simulator:
  max_model_len: 131072
  max_num_seqs: 2
  max_num_batched_tokens: 256
  timing:
    front_end_ms: 25.915
    overhead_ms: 5.1202
    weights_ms: 17.097
    chunk_ms: 1.0488e-06
    token_us: 26.271
    request_us: 158.36
    pair_ns: 3.2931
    kv_read_ns: 2762.4
