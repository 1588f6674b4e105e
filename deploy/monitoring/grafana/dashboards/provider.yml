apiVersion: 1
providers:
  - name: fedwarden
    type: file
    options: { path: /etc/grafana/provisioning/dashboards }
