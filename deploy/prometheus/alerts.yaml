groups:
  - name: admission-proxy
    rules:
      - alert: AdmissionCountMismatch
        expr: increase(admission_count_mismatches_total[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} saw reported usage differ from its count; run admission-proxy doctor."

      - alert: AdmissionNotReady
        # The second half finds a proxy that has died, whatever its job is called.
        expr: admission_ready == 0 or (up == 0 and on (instance) last_over_time(admission_ready[1d]))
        for: 10m # longer than vLLM takes to load
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is down, or its /readyz says why it is not ready."

      - alert: AdmissionRefusalSurge
        expr: |
          sum without (route, model, verdict, code) (rate(admission_requests_total{verdict="refused",code!="unauthorized"}[5m]))
            / sum without (route, model, verdict, code) (rate(admission_requests_total{verdict=~"refused|admitted"}[5m]))
            > 0.2
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses over a fifth of its requests."

      - alert: AdmissionRequestsFail
        expr: |
          sum without (route, model, verdict, code) (rate(admission_requests_total{verdict="failed"}[5m]))
            / sum without (route, model, verdict, code) (rate(admission_requests_total[5m]))
            > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} fails over 5% of its requests; the log has each one's reason."

      - alert: AdmissionRequestsAbandoned
        expr: |
          sum without (route, model, verdict, code) (rate(admission_requests_total{verdict="abandoned"}[5m]))
            / sum without (route, model, verdict, code) (rate(admission_requests_total[5m]))
            > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Clients of {{ $labels.instance }} give up on over 5% of their requests before those are forwarded."
