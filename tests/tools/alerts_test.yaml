rule_files: [../../deploy/prometheus/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'admission_count_mismatches_total{instance="sick"}', values: 0x15 1x10}
      - {series: 'admission_count_mismatches_total{instance="well"}', values: 3x25}
      - {series: 'admission_ready{instance="sick"}', values: 0x25}
      - {series: 'admission_ready{instance="well"}', values: 1x14 0x10}
      - {series: 'admission_ready{instance="dead"}', values: 1 1 stale}
      - {series: 'up{instance="dead"}', values: 1 1 0x23}
      - {series: 'up{instance="another program"}', values: 0x25}
      - {series: 'admission_requests_total{instance="well",verdict="refused",code="unauthorized"}', values: 0+9x25}
      - {series: 'admission_requests_total{instance="sick",verdict="refused"}', values: 0+3x25}
      - {series: 'admission_requests_total{instance="sick",verdict="admitted"}', values: 0+7x25}
      - {series: 'admission_requests_total{instance="well",verdict="refused"}', values: 0+1x25}
      - {series: 'admission_requests_total{instance="well",verdict="admitted"}', values: 0+9x25}
      - {series: 'admission_requests_total{instance="failing",model="a",verdict="failed"}', values: 0+1x25}
      - {series: 'admission_requests_total{instance="failing",model="b",verdict="admitted"}', values: 0+9x25}
      - {series: 'admission_requests_total{instance="slow",model="a",verdict="abandoned"}', values: 0+1x25}
      - {series: 'admission_requests_total{instance="busy",verdict="failed"}', values: 0+1x25}
      - {series: 'admission_requests_total{instance="busy",verdict="abandoned"}', values: 0+1x25}
      - {series: 'admission_requests_total{instance="busy",verdict="admitted"}', values: 0+98x25}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="AdmissionCountMismatch",instance="sick"}', value: 1}
          - {labels: '{alertname="AdmissionNotReady",instance="sick"}', value: 1}
          - {labels: '{alertname="AdmissionNotReady",instance="dead"}', value: 1}
          - {labels: '{alertname="AdmissionRefusalSurge",instance="sick"}', value: 1}
          - {labels: '{alertname="AdmissionRequestsFail",instance="failing"}', value: 1}
          - {labels: '{alertname="AdmissionRequestsAbandoned",instance="slow"}', value: 1}
