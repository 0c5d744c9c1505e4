# Values for prometheus-adapter's chart. A pod exports a series for each model, and the autoscaler takes one for each pod.
rules:
  custom:
    - seriesQuery: 'fitserve_requests_waiting{namespace!="", pod!=""}'
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      metricsQuery: sum by (<<.GroupBy>>) (<<.Series>>{<<.LabelMatchers>>})
