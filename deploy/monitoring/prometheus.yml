# One job finds a store's masters, and every node and client that serves metrics.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: kvferry
    http_sd_configs:
      # One entry for each master, standbys included.
      - url: http://127.0.0.1:9003/service_discovery
        refresh_interval: 15s
