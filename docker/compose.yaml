# docker compose -f docker/compose.yaml --profile demo up --build
#
# A stack for one machine. Nothing in it has a password, so every port is published on loopback only.
name: adktrace

x-adktrace: &adktrace
  build:
    context: ..
    dockerfile: docker/Dockerfile
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  sidecar:
    <<: *adktrace
    restart: unless-stopped
    environment:
      ADKTRACE_NO_AUTH: "true"
      ADKTRACE_ALLOW_HOST: sidecar
      ADKTRACE_FORWARD: grpc://jaeger:4317
      ADKTRACE_JAEGER_URL: http://localhost:16686
    ports:
      - 127.0.0.1:4317:4317
      - 127.0.0.1:4318:4318
    volumes:
      - sidecar:/data

  prometheus:
    image: prom/prometheus:v3.14.0
    restart: unless-stopped
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --enable-feature=exemplar-storage
      # By default, any web page may read the API. Only Prometheus's own pages need to.
      - --web.cors.origin=http://localhost:9090
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../dashboards/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus
    # Dashboards count from the first scrape on, so the demo waits for it.
    healthcheck:
      test: wget -qO- http://127.0.0.1:9090/api/v1/targets | grep -q '"health":"up"'
      interval: 5s
      start_period: 1m

  jaeger:
    # Later releases drop the HTTP endpoints that Grafana's trace search calls.
    image: jaegertracing/jaeger:2.20.0
    restart: unless-stopped
    environment:
      JAEGER_LISTEN_HOST: 0.0.0.0
    ports:
      - 127.0.0.1:16686:16686

  grafana:
    image: grafana/grafana:13.2.0
    restart: unless-stopped
    environment:
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      # Lets viewers open Explore. They still cannot save.
      GF_USERS_VIEWERS_CAN_EDIT: "true"
      # Answers only as localhost, so that a web page cannot reach it under a name of its own.
      GF_SERVER_ENFORCE_DOMAIN: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      # Otherwise Grafana downloads plugins at every start.
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      DEBUGGER_URL: http://localhost:4318
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/adktrace/adktrace-overview.json
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./grafana/datasources.yaml:/etc/grafana/provisioning/datasources/adktrace.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/adktrace.yaml:ro
      - ../dashboards/grafana:/etc/grafana/adktrace:ro

  demo:
    <<: *adktrace
    profiles: [demo]
    command: [demo, --to, "http://sidecar:4318", --every, 2s]
    healthcheck:
      disable: true
    depends_on:
      sidecar: {condition: service_healthy}
      prometheus: {condition: service_healthy}

  # compose.server.yaml connects the sidecar and Grafana to these two.
  server:
    <<: *adktrace
    profiles: [server]
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args: {EXTRAS: "[clickhouse]"}
    command: [server]
    restart: unless-stopped
    environment:
      ADKTRACE_NO_AUTH: "true"
      ADKTRACE_ALLOW_HOST: server
      ADKTRACE_CLICKHOUSE: http://clickhouse:8123/adktrace
      ADKTRACE_JAEGER_URL: http://localhost:16686
    ports:
      - 127.0.0.1:4319:4318
    depends_on:
      clickhouse: {condition: service_healthy}

  # It has no password either, so it publishes no port.
  clickhouse:
    image: clickhouse/clickhouse-server:26.12
    profiles: [server]
    restart: unless-stopped
    environment:
      CLICKHOUSE_SKIP_USER_SETUP: "1"
    ulimits:
      nofile: 262144
    volumes:
      - ./clickhouse/grafana-user.xml:/etc/clickhouse-server/users.d/grafana.xml:ro
      - clickhouse:/var/lib/clickhouse
    healthcheck:
      test: wget -qO- http://127.0.0.1:8123/ping
      interval: 5s
      start_period: 1m

volumes:
  clickhouse:
  sidecar:
  prometheus:
