# Prometheus alert rules. After a change, run: promtool test rules alerts.test.yaml
groups:
  - name: memwal
    rules:
      # Targets are known by a metric of theirs, so the scrape job may have any name.
      - alert: MemwalDown
        expr: up == 0 and on (instance) last_over_time(memwal_memory_budget_bytes[1d])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer, or refuses Prometheus's token."

      - alert: MemwalTableStopped
        expr: min by (table) (memwal_table_running) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Table {{ $labels.table }} is not running. `memwal status` says why."

      - alert: MemwalTableBehind
        expr: max by (table) (memwal_table_lag_seconds > memwal_table_freshness_seconds)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Table {{ $labels.table }} misses its freshness. Check its merger."

      # One failure leaves the window before the alert is due.
      - alert: MemwalJobsFailing
        expr: sum by (table) (increase(memwal_job_failures_total[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Jobs of table {{ $labels.table }} keep failing. The log has the cause."

      - alert: MemwalSlowAcknowledgements
        expr: >-
          histogram_quantile(0.99, sum by (table, le) (rate(memwal_ack_duration_seconds_bucket[5m])))
          > 2.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Writes to table {{ $labels.table }} are slow. Check storage and memory."

      # Probes and scrapes are left out, since on a quiet node they would hide the failures.
      - alert: MemwalRequestsFailing
        expr: >-
          sum by (instance) (rate(memwal_http_requests_total{route=~".*/v1/.*", status=~"429|5.."}[5m]))
          / sum by (instance) (rate(memwal_http_requests_total{route=~".*/v1/.*"}[5m]))
          > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} fails requests. /api/v1/errors has the causes."

      - alert: MemwalSourceNotRunning
        expr: min by (source) (memwal_source_running) == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Source {{ $labels.source }} is not running. `memwal status` says why."

      # Several nodes can report one partition, hence the maximum.
      - alert: MemwalSourceFallingBehind
        expr: >-
          sum by (source) (max by (source, topic, partition) (memwal_source_lag_records)) > 10000
          and sum by (source) (max by (source, topic, partition) (deriv(memwal_source_lag_records[10m]))) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Source {{ $labels.source }} reads more slowly than its topics grow."

      # `increase` misses what a counter held when it was first scraped.
      - alert: MemwalDeadLetters
        expr: >-
          sum by (source) (
            increase(memwal_source_dead_letters_total[15m]) > 0
            or (memwal_source_dead_letters_total > 0 unless last_over_time(memwal_source_dead_letters_total[1h] offset 15m))
          )
        labels: {severity: warning}
        annotations:
          summary: "Source {{ $labels.source }} has new dead letters. Fix the cause, then `memwal replay`."
