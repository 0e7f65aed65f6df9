# An application with the sidecar in its pod. It needs Kubernetes 1.29 or later, and a secret with four tokens:
#   kubectl create secret generic adktrace \
#     $(for key in full ingest read metrics; do echo "--from-literal=$key=$(openssl rand -hex 32)"; done)
apiVersion: v1
kind: Service
metadata:
  name: agent
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: agent
---
# A StatefulSet gives each pod a volume of its own that outlives it. Two sidecars cannot share a directory.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: agent
spec:
  serviceName: agent
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: agent
  template:
    metadata:
      labels:
        app.kubernetes.io/name: agent
    spec:
      securityContext:
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # As an init container that keeps running, it starts before the application and stops after its last spans.
        - name: adktrace
          image: adktrace:0.1.0 # Push it to your registry, and name that here.
          restartPolicy: Always
          env:
            - {name: ADKTRACE_TOKEN_FILE, value: /etc/adktrace/full}
            - {name: ADKTRACE_INGEST_TOKEN_FILE, value: /etc/adktrace/ingest}
            - {name: ADKTRACE_READ_TOKEN_FILE, value: /etc/adktrace/read}
            - {name: ADKTRACE_METRICS_TOKEN_FILE, value: /etc/adktrace/metrics}
            - {name: ADKTRACE_GRPC, value: "127.0.0.1:4317"}
            - {name: ADKTRACE_MAX_DISK, value: 8GiB}
            # The second destination is server.yaml. Remove it and the next two variables if you run no server.
            - {name: ADKTRACE_FORWARD, value: "grpc://jaeger-collector:4317,http://adktrace-server:4318"}
            - name: SERVER_TOKEN
              valueFrom:
                secretKeyRef: {name: adktrace-server, key: ingest}
            - {name: ADKTRACE_FORWARD_HEADER, value: "adktrace-server@authorization=Bearer $(SERVER_TOKEN)"}
          ports:
            - {name: adktrace, containerPort: 4318}
          startupProbe:
            httpGet: {path: /healthz, port: 4318}
            periodSeconds: 1
            failureThreshold: 120
          # Not /healthz, and no readiness probe: a full disk must not take the application out of service.
          livenessProbe:
            tcpSocket: {port: 4318}
            periodSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: 100m, memory: 192Mi}
            limits: {cpu: "1", memory: 1Gi}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: adktrace, mountPath: /data}
            - {name: tokens, mountPath: /etc/adktrace, readOnly: true}
      containers:
        - name: agent
          image: your-agent:1.0.0 # Its TracingMonitor() sends to localhost:4317.
          env:
            - {name: OTEL_SERVICE_NAME, value: agent}
            - {name: ADKTRACE_INGEST_TOKEN_FILE, value: /etc/adktrace/ingest}
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 1Gi}
          volumeMounts:
            - {name: ingest-token, mountPath: /etc/adktrace, readOnly: true}
      # Unlike variables, mounted files follow changes of the secret, so tokens can be replaced without a restart.
      volumes:
        - name: tokens
          secret: {secretName: adktrace}
        - name: ingest-token
          secret:
            secretName: adktrace
            items: [{key: ingest, path: ingest}]
  volumeClaimTemplates:
    - metadata:
        name: adktrace
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
