# The targets of a compose profile that is not running show as down.
global:
  scrape_interval: 2s

rule_files: [rules.yml]

scrape_configs:
  # replayer labels its own series as simulated or not. A server's get the label here.
  - job_name: replayer
    static_configs:
      - targets: ["replayer:9464", "replayer-vllm:9464", "replayer-tgi:9464"]
  - job_name: simulator
    static_configs:
      - {targets: ["simulator:8000"], labels: {simulated: "true"}}
  - job_name: vllm
    static_configs:
      - {targets: ["vllm:8000"], labels: {simulated: "false"}}
  - job_name: tgi
    static_configs:
      - {targets: ["tgi:8000"], labels: {simulated: "false"}}
