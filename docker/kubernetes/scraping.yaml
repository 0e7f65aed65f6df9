# For the Prometheus Operator. Add the labels that your Prometheus selects pod monitors by.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: adktrace
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: agent
  podMetricsEndpoints:
    - port: adktrace
      interval: 15s
      authorization:
        credentials: {name: adktrace, key: metrics}
      relabelings:
        # A pod keeps its name and its totals over a restart, but not its address.
        - sourceLabels: [__meta_kubernetes_pod_name]
          targetLabel: instance
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: adktrace-server
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: adktrace-server
  podMetricsEndpoints:
    - port: http
      interval: 15s
      authorization:
        credentials: {name: adktrace-server, key: metrics}
