groups:
  - name: fedwarden
    rules:
      - alert: FedwardenDown
        # `serve` exits when the run is finished, but only after a scrape has seen that.
        expr: |
          up{job="fedwarden"} == 0
          unless on (job, instance)
          last_over_time(fedwarden_finished[7d]) == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: The coordinator does not respond. `fedwarden serve` resumes the run.

      - alert: FedwardenStalled
        expr: |
          time() - fedwarden_round_closed_timestamp_seconds > 3600
          unless fedwarden_paused == 1 unless fedwarden_finished == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: No round has closed for an hour. `fedwarden status` says what it waits for.

      - alert: FedwardenNoQuorum
        expr: fedwarden_concern{event="round.no_quorum"} == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: Too few clients respond. Reconnect them, or `fedwarden revoke NAME` those that are gone.

      - alert: FedwardenClientBanned
        expr: increase(fedwarden_events_total{event=~"client.banned|client.disconnected"}[10m]) > 0
        labels: { severity: info }
        annotations:
          summary: A client was banned or disconnected. `fedwarden explain NAME` shows the evidence.

      - alert: FedwardenManyExcluded
        expr: |
          sum without (standing) (fedwarden_clients{standing=~"banned|disconnected"})
          / sum without (standing) (fedwarden_clients) > 1 / 3
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the clients are excluded: a broad attack, or false positives on non-IID data."

      - alert: FedwardenDefenceAlarm
        expr: increase(fedwarden_events_total{event="defence.alarm"}[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: The detector flags most of the cohort, or has too few updates. See `fedwarden events --warnings`.

      - alert: FedwardenModelDeclining
        expr: fedwarden_concern{event="model.declining"} == 1
        labels: { severity: warning }
        annotations:
          summary: Validation metrics are declining. `fedwarden status` names the round to roll back to.

      - alert: FedwardenUpdatesUnchanged
        expr: fedwarden_concern{event="update.unchanged"} == 1
        labels: { severity: warning }
        annotations:
          summary: Some clients do not train. `fedwarden status` names them.

      - alert: FedwardenAnalysisBehind
        expr: fedwarden_concern{event="analysis.behind"} == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Rounds are waiting for analysis. Raise analysis.threads, or add a GPU.

      - alert: FedwardenCertificateExpiring
        expr: fedwarden_concern{event="certificate.expiring"} == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: A certificate is not being renewed. `fedwarden status` names its holder.

      - alert: FedwardenDiskFilling
        expr: fedwarden_concern{event="disk.filling"} == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The run's disk is nearly full. Free some space.
