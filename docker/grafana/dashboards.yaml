apiVersion: 1

providers:
  - name: adktrace
    folder: adktrace
    type: file
    options:
      path: /etc/grafana/adktrace
