rule_files: [rules.yml]
evaluation_interval: 1m
tests:
  - name: replicas are added, each server is read, and an idle model has no mean length
    interval: 1m
    input_series:
      - {series: 'vllm:request_success_total{job="v",instance="1",model_name="m"}', values: 0+60x10}
      # This one restarts.
      - {series: 'vllm:request_success_total{job="v",instance="2",model_name="m"}', values: 0+60x7 60+60x2}
      - {series: 'vllm:request_success_total{job="v",instance="3",model_name="idle"}', values: 5+0x10}
      - {series: 'vllm:prompt_tokens_total{job="v",instance="1",model_name="m"}', values: 0+60000x10}
      - {series: 'vllm:prompt_tokens_total{job="v",instance="3",model_name="idle"}', values: 5+0x10}
      - {series: 'vllm:generation_tokens_total{job="v",instance="1",model_name="m"}', values: 0+6000x10}
      - {series: 'tgi_request_success{job="t"}', values: 0+240x10}
      - {series: 'tgi_request_count{job="t"}', values: 0+480x10}
      # Prompts of 100 tokens, of which 2 a minute are recorded again with 1,024 more.
      - {series: 'tgi_request_input_length_count{job="t"}', values: 0+242x10}
      - {series: 'tgi_request_input_length_sum{job="t"}', values: 0+26248x10}
      - {series: 'tgi_request_generated_tokens_sum{job="t"}', values: 0+2400x10}
      - {series: 'sglang:num_requests_total{job="s",model_name="m"}', values: 0+480x10}
      - {series: 'sglang:prompt_tokens_total{job="s",model_name="m"}', values: 0+9600x10}
      - {series: 'sglang:generation_tokens_total{job="s",model_name="m"}', values: 0+2400x10}
    promql_expr_test:
      - expr: round(job_model:llm_requests:rate5m, 0.001)
        eval_time: 10m
        exp_samples:
          - {labels: '{job="v",model_name="m"}', value: 2}
          - {labels: '{job="v",model_name="idle"}', value: 0}
          - {labels: '{job="t"}', value: 4}
          - {labels: '{job="s",model_name="m"}', value: 8}
      - expr: round(job_model:llm_input_tokens_per_request:ratio_rate5m)
        eval_time: 10m
        exp_samples:
          - {labels: '{job="v",model_name="m"}', value: 500}
          - {labels: '{job="t"}', value: 100}
          - {labels: '{job="s",model_name="m"}', value: 20}
      - expr: round(job_model:llm_output_tokens_per_request:ratio_rate5m)
        eval_time: 10m
        exp_samples:
          - {labels: '{job="v",model_name="m"}', value: 50}
          - {labels: '{job="t"}', value: 10}
          - {labels: '{job="s",model_name="m"}', value: 5}

  - name: 22 hours at 1 a second and 2 at 13 have a mean of 2, and so a peak multiplier of 6.5
    interval: 1m
    input_series:
      - {series: 'tgi_request_success{job="t"}', values: 0+60x720 43980+780x119 136860+60x720}
    promql_expr_test:
      - expr: round(job_model:llm_requests:peak_multiplier1d, 0.1)
        eval_time: 25h
        exp_samples:
          - {labels: '{job="t"}', value: 6.5}
