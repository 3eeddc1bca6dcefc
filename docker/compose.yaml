# docker compose up -d                 a run against the simulator, shown at http://127.0.0.1:3000
# docker compose up -d replayer-vllm   a capacity search of vLLM, on a GPU
# docker compose up -d replayer-tgi    the same for TGI; set TGI_REGISTRY first
name: replayer

x-image: &image
  # With no image name, each service builds its own from the same layers, and nothing is pulled in its place.
  build: {context: .., dockerfile: docker/Dockerfile}
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  # Each open request is a socket.
  ulimits: {nofile: 65536}

x-load: &load
  <<: *image
  environment: [REPLAYER_API_KEY, HF_TOKEN]
  volumes: ["results:/home/replayer/results"]
  # A stopped run saves its rows.
  stop_grace_period: 1m

x-gpu: &gpu
  shm_size: 2g
  deploy:
    resources:
      reservations:
        devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

services:
  simulator:
    <<: *image
    command: serve --host 0.0.0.0 --port 8000
    ports: ["127.0.0.1:8000:8000"]

  replayer:
    <<: *load
    command: run launch-day --url http://simulator:8000 --wait 2m --serve-metrics 0.0.0.0:9464
    depends_on: [simulator, grafana]

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:12.3.1
    environment:
      # Anyone who reaches the port may look. Nobody can log in, so there is no password to keep.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/replayer.json
    volumes:
      - ./grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
    ports: ["127.0.0.1:3000:3000"]
    depends_on: [prometheus]

  vllm:
    <<: *gpu
    profiles: [vllm]
    image: vllm/vllm-openai:v0.35.0
    entrypoint: [vllm, serve]
    command: ${MODEL:-Qwen/Qwen2.5-1.5B-Instruct} --host 0.0.0.0 --port 8000
    environment: [HF_TOKEN, "VLLM_API_KEY=${REPLAYER_API_KEY:-}", HF_HOME=/data, VLLM_NO_USAGE_STATS=1]
    volumes: ["models:/data"]
    ports: ["127.0.0.1:8001:8000"]

  replayer-vllm:
    <<: *load
    profiles: [vllm]
    command: capacity short-qa --url http://vllm:8000 --wait 30m --workers auto --serve-metrics 0.0.0.0:9464
    depends_on: [vllm, grafana]

  tgi:
    <<: *gpu
    profiles: [tgi]
    # A required variable would stop the other profiles too, so the default is a host that cannot exist.
    image: ${TGI_REGISTRY:-set-tgi-registry.invalid}/huggingface/text-generation-inference:3.3.5
    # By default TGI refuses a 129th request, and the search would find that limit and not the GPU's.
    command: >-
      --model-id ${MODEL:-Qwen/Qwen2.5-1.5B-Instruct} --hostname 0.0.0.0 --port 8000
      --max-concurrent-requests 4096 --usage-stats off
    # No API key: TGI's launcher would write it to its log.
    environment: [HF_TOKEN]
    volumes: ["models:/data"]
    ports: ["127.0.0.1:8002:8000"]

  replayer-tgi:
    <<: *load
    profiles: [tgi]
    command: capacity short-qa --url http://tgi:8000 --wait 30m --workers auto --serve-metrics 0.0.0.0:9464
    depends_on: [tgi, grafana]

volumes:
  results:
  prometheus:
  models:
