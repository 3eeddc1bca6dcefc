apiVersion: 1
providers:
  - name: replayer
    type: file
    options: {path: /etc/grafana/dashboards}
