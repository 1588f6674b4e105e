# For `promtool test rules`.
rule_files: [../../../deploy/monitoring/prometheus/alerts.yml]
evaluation_interval: 1m
tests:
  - name: a run that crashed in any round is down, and a finished one is not
    interval: 1m
    input_series:
      - { series: 'up{job="fedwarden", instance="crashed"}', values: 1 0x9 }
      - { series: 'fedwarden_round{job="fedwarden", instance="crashed"}', values: "7" }
      - { series: 'fedwarden_rounds_planned{job="fedwarden", instance="crashed"}', values: "20" }
      - { series: 'fedwarden_finished{job="fedwarden", instance="crashed"}', values: "0" }
      - { series: 'up{job="fedwarden", instance="crashed-in-last-round"}', values: 1 0x9 }
      - { series: 'fedwarden_round{job="fedwarden", instance="crashed-in-last-round"}', values: "20" }
      - { series: 'fedwarden_rounds_planned{job="fedwarden", instance="crashed-in-last-round"}', values: "20" }
      - { series: 'fedwarden_finished{job="fedwarden", instance="crashed-in-last-round"}', values: "0" }
      - { series: 'up{job="fedwarden", instance="finished"}', values: 1 0x9 }
      - { series: 'fedwarden_round{job="fedwarden", instance="finished"}', values: "20" }
      - { series: 'fedwarden_rounds_planned{job="fedwarden", instance="finished"}', values: "20" }
      - { series: 'fedwarden_finished{job="fedwarden", instance="finished"}', values: "1" }
      - { series: 'up{job="fedwarden", instance="stopped-early"}', values: 1 0x9 }
      - { series: 'fedwarden_round{job="fedwarden", instance="stopped-early"}', values: "7" }
      - { series: 'fedwarden_rounds_planned{job="fedwarden", instance="stopped-early"}', values: "20" }
      - { series: 'fedwarden_finished{job="fedwarden", instance="stopped-early"}', values: "1" }
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 9m
        exp_samples:
          - { labels: '{alertname="FedwardenDown", instance="crashed"}', value: 1 }
          - { labels: '{alertname="FedwardenDown", instance="crashed-in-last-round"}', value: 1 }

  - name: a paused run has not stalled
    interval: 1m
    input_series:
      - { series: 'fedwarden_round_closed_timestamp_seconds{instance="stuck"}', values: 0x70 }
      - { series: 'fedwarden_paused{instance="stuck"}', values: 0x70 }
      - { series: 'fedwarden_round_closed_timestamp_seconds{instance="paused"}', values: 0x70 }
      - { series: 'fedwarden_paused{instance="paused"}', values: 1x70 }
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 70m
        exp_samples: [{ labels: '{alertname="FedwardenStalled", instance="stuck"}', value: 1 }]

  - name: a ban is news for ten minutes, and a broad one stays
    interval: 1m
    input_series:
      - { series: 'fedwarden_events_total{event="client.banned"}', values: 0 4x20 }
      - { series: 'fedwarden_clients{standing="banned"}', values: 0 4x20 }
      - { series: 'fedwarden_clients{standing="trusted"}', values: 10 6x20 }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 2m
        exp_samples: [{ labels: '{alertname="FedwardenClientBanned"}', value: 1 }]
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples: [{ labels: '{alertname="FedwardenManyExcluded"}', value: 1 }]
