global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: fedwarden
    static_configs:
      - targets: ["dashboard:7402"] # the coordinator's name on the network that clients are not on
