# docker compose -f docker/compose.yaml -f docker/compose.server.yaml --profile server --profile demo up --build
#
# A profile only adds services. This file makes the sidecar forward to the server, and Grafana link to it.
services:
  sidecar:
    environment:
      ADKTRACE_FORWARD: grpc://jaeger:4317,grpc://server:4317

  grafana:
    environment:
      DEBUGGER_URL: http://localhost:4319
      # Grafana downloads the ClickHouse plugin when it starts.
      GF_PLUGINS_PREINSTALL_DISABLED: "false"
      GF_PLUGINS_PREINSTALL_SYNC: grafana-clickhouse-datasource
    volumes:
      - ./grafana/server/datasources.yaml:/etc/grafana/provisioning/datasources/clickhouse.yaml:ro
      - ./grafana/server/adktrace-invocation.json:/etc/grafana/adktrace/adktrace-invocation.json:ro
