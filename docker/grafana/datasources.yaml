apiVersion: 1

datasources:
  - name: Prometheus
    uid: prometheus
    type: prometheus
    access: proxy
    url: http://prometheus:9090
    isDefault: true
    jsonData:
      timeInterval: 5s
      httpMethod: POST
      # Grafana fills in environment variables here. $$ leaves a dollar sign.
      exemplarTraceIdDestinations:
        - name: trace_id
          urlDisplayLabel: Show the trace
          url: /d/adktrace-invocation?var-trace=$${__value.raw}
        - name: trace_id
          urlDisplayLabel: Open in the debugger
          url: ${DEBUGGER_URL}/turns/$${__value.raw}
        - name: trace_id
          urlDisplayLabel: Open in Explore
          datasourceUid: jaeger

  - name: Jaeger
    uid: jaeger
    type: jaeger
    access: proxy
    url: http://jaeger:16686
