global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: adktrace
    static_configs:
      - targets: ["sidecar:4318"]
  # Compose has a DNS record for the server only while its profile runs, so this job is otherwise empty.
  - job_name: adktrace-server
    dns_sd_configs:
      - {names: [server], type: A, port: 4318}
