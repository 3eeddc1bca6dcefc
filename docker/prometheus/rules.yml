# Traffic under one set of names, for vLLM, TGI and SGLang. The 5m windows suit scrapes up to 75 s apart.
groups:
  - name: replayer-traffic
    interval: 1m
    rules:
      # Not tgi_request_count, which counts a request to an OpenAI route twice.
      - record: job_model:llm_requests:rate5m
        expr: |
          sum by (job, model_name) (rate(vllm:request_success_total[5m]))
          or sum by (job, model_name) (rate(tgi_request_success[5m]))
          or sum by (job, model_name) (rate(sglang:num_requests_total[5m]))
      # TGI records an input again, 1,024 tokens longer, for each further round of a long answer. The correction is
      # exact for answers of up to two rounds, and leaves the rate too high for longer ones.
      - record: job_model:tgi_later_rounds:rate5m
        expr: |
          clamp_min(
            sum by (job, model_name) (rate(tgi_request_input_length_count[5m]))
            - sum by (job, model_name) (rate(tgi_request_success[5m]))
            - (
              sum by (job, model_name) (rate(tgi_request_failure{err=~"dropped|generation"}[5m]))
              or 0 * sum by (job, model_name) (rate(tgi_request_success[5m]))
            ),
            0
          )
      - record: job_model:llm_input_tokens:rate5m
        expr: |
          sum by (job, model_name) (rate(vllm:prompt_tokens_total[5m]))
          or clamp_min(sum by (job, model_name) (rate(tgi_request_input_length_sum[5m])) - 1024 * job_model:tgi_later_rounds:rate5m, 0)
            * sum by (job, model_name) (rate(tgi_request_success[5m]))
            / (sum by (job, model_name) (rate(tgi_request_input_length_count[5m])) > 0)
          or sum by (job, model_name) (rate(tgi_request_input_length_sum[5m]))
          or sum by (job, model_name) (rate(sglang:prompt_tokens_total[5m]))
      - record: job_model:llm_output_tokens:rate5m
        expr: |
          sum by (job, model_name) (rate(vllm:generation_tokens_total[5m]))
          or sum by (job, model_name) (rate(tgi_request_generated_tokens_sum[5m]))
          or sum by (job, model_name) (rate(sglang:generation_tokens_total[5m]))
      # With no requests there is no mean, so the point is left out.
      - record: job_model:llm_input_tokens_per_request:ratio_rate5m
        expr: job_model:llm_input_tokens:rate5m / (job_model:llm_requests:rate5m > 0)
      - record: job_model:llm_output_tokens_per_request:ratio_rate5m
        expr: job_model:llm_output_tokens:rate5m / (job_model:llm_requests:rate5m > 0)
      - record: job_model:llm_requests:avg1h_rate5m
        expr: avg_over_time(job_model:llm_requests:rate5m[1h])
      # The last day's busiest hour over its mean.
      - record: job_model:llm_requests:peak_multiplier1d
        expr: |
          max_over_time(job_model:llm_requests:avg1h_rate5m[1d])
          / (avg_over_time(job_model:llm_requests:rate5m[1d]) > 0)
