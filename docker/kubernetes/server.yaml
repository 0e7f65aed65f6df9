# One debugger for all pods. It needs a ClickHouse server, and a secret with its URL and four tokens:
#   kubectl create secret generic adktrace-server --from-literal=clickhouse=https://USER:PASSWORD@HOST:8443/adktrace \
#     $(for key in full ingest read metrics; do echo "--from-literal=$key=$(openssl rand -hex 32)"; done)
apiVersion: v1
kind: Service
metadata:
  name: adktrace-server
spec:
  selector:
    app.kubernetes.io/name: adktrace-server
  # A Service balances connections. Sidecars forward over HTTP, which opens one for each request.
  ports:
    - {name: grpc, port: 4317, targetPort: grpc}
    - {name: http, port: 4318, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: adktrace-server
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: adktrace-server
  template:
    metadata:
      labels:
        app.kubernetes.io/name: adktrace-server
    spec:
      securityContext:
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: adktrace-server:0.1.0 # Build it with --build-arg "EXTRAS=[clickhouse]", and push it to your registry.
          args: [server]
          env:
            - name: ADKTRACE_CLICKHOUSE
              valueFrom:
                secretKeyRef: {name: adktrace-server, key: clickhouse}
            - {name: ADKTRACE_TOKEN_FILE, value: /etc/adktrace/full}
            - {name: ADKTRACE_INGEST_TOKEN_FILE, value: /etc/adktrace/ingest}
            - {name: ADKTRACE_READ_TOKEN_FILE, value: /etc/adktrace/read}
            - {name: ADKTRACE_METRICS_TOKEN_FILE, value: /etc/adktrace/metrics}
          ports:
            - {name: grpc, containerPort: 4317}
            - {name: http, containerPort: 4318}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
          # Not /healthz: a restart does not repair ClickHouse.
          livenessProbe:
            tcpSocket: {port: http}
            periodSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tokens, mountPath: /etc/adktrace, readOnly: true}
      volumes:
        - name: tokens
          secret: {secretName: adktrace-server}
