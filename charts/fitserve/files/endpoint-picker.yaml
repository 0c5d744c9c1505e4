# For llm-d's endpoint picker, 0.10. It takes one series for each figure, so it reads a pod's totals.
apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
plugins:
  - type: metrics-data-source
    parameters:
      scheme: http
      path: /metrics/picker
  - type: core-metrics-extractor
    parameters:
      defaultEngine: fitserve
      engineConfigs:
        - name: fitserve
          queuedRequestsSpec: fitserve_pod_requests_waiting
          runningRequestsSpec: fitserve_pod_requests_running
          kvUsageSpec: fitserve_pod_kv_cache_usage_ratio
          customMetrics:
            - {attributeKey: degraded, metricSpec: fitserve_pod_degraded}
  # The picker's own parsers refuse the paths that they do not know, such as Ollama's.
  - type: passthrough-parser
  - type: queue-scorer
  - type: kv-cache-utilization-scorer
  - type: endpoint-attribute-scorer
    name: not-degraded
    parameters:
      attributeKey: degraded
      algorithm:
        type: linear_lower_is_better
        normalization:
          fixedRange: {min: 0, max: 1}
  - type: max-score-picker
requestHandler:
  parsers:
    - pluginRef: passthrough-parser
schedulingProfiles:
  - name: default
    # Each score is from 0 to 1, and each weight beats those below it together.
    # So a degraded pod gets a request only when the others have longer queues.
    plugins:
      - {pluginRef: queue-scorer, weight: 4}
      - {pluginRef: not-degraded, weight: 2}
      - {pluginRef: kv-cache-utilization-scorer, weight: 1}
      - pluginRef: max-score-picker
