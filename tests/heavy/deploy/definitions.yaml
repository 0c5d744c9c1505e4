# The other projects' kinds that the chart makes, each with only the fields that the chart writes or its tests set.
# Names, types and limits were compared with the named file. The API server refuses a field that is not here.

# kedacore/keda: config/crd/bases/keda.sh_scaledobjects.yaml
keda.sh/v1alpha1/ScaledObject:
  required: [scaleTargetRef, triggers]
  properties:
    scaleTargetRef:
      type: object
      required: [name]
      properties: {apiVersion: &text {type: string}, kind: *text, name: *text}
    minReplicaCount: &count {type: integer, format: int32}
    maxReplicaCount: *count
    advanced:
      type: object
      properties:
        horizontalPodAutoscalerConfig:
          type: object
          properties:
            behavior:
              type: object
              properties:
                scaleDown:
                  type: object
                  properties:
                    stabilizationWindowSeconds: *count
                    policies:
                      type: array
                      items:
                        type: object
                        required: [type, value, periodSeconds]
                        properties: {type: *text, value: *count, periodSeconds: *count}
    triggers:
      type: array
      items:
        type: object
        required: [type, metadata]
        properties:
          type: *text
          metricType: *text
          metadata: &texts {type: object, additionalProperties: *text}
          authenticationRef: {type: object, required: [name], properties: {name: *text, kind: *text}}

# kubernetes-sigs/gateway-api-inference-extension: config/crd/bases/inference.networking.k8s.io_inferencepools.yaml
inference.networking.k8s.io/v1/InferencePool:
  required: [selector, targetPorts, endpointPickerRef]
  properties:
    selector:
      type: object
      required: [matchLabels]
      properties:
        matchLabels:
          type: object
          minProperties: 1
          maxProperties: 64
          additionalProperties: {type: string, maxLength: 63}
    targetPorts:
      type: array
      minItems: 1
      maxItems: 8
      items: &numberedPort
        type: object
        required: [number]
        properties:
          number: &port {type: integer, format: int32, minimum: 1, maximum: 65535}
    endpointPickerRef:
      type: object
      required: [name, port]  # the port because it is a Service
      properties:
        name: &name {type: string, minLength: 1, maxLength: 253}
        port: *numberedPort
        failureMode: {type: string, enum: [FailOpen, FailClose]}

# kubernetes-sigs/gateway-api: config/crd/standard/gateway.networking.k8s.io_httproutes.yaml, apis/v1/httproute_types.go
gateway.networking.k8s.io/v1/HTTPRoute:
  properties:
    parentRefs:
      type: array
      maxItems: 32
      items:
        type: object
        required: [name]
        properties: {name: *name, namespace: {type: string, minLength: 1, maxLength: 63}, sectionName: *name}
    hostnames:
      type: array
      maxItems: 16
      items: *name
    rules:
      type: array
      maxItems: 16
      x-kubernetes-validations:
        - rule: self.map(rule, size(rule.matches)).sum() <= 128
      items:
        type: object
        properties:
          matches:
            type: array
            maxItems: 64
            items:
              type: object
              properties:
                method: {type: string, enum: [GET, HEAD, POST, PUT, DELETE, CONNECT, OPTIONS, TRACE, PATCH]}
                path:
                  type: object
                  properties:
                    type: {type: string, enum: [Exact, PathPrefix]}
                    value: {type: string, maxLength: 1024, pattern: '^(/|(/[-\w.~]+)+)$'}  # narrower than theirs
          timeouts:
            type: object
            properties:
              request: &duration {type: string, pattern: '^([0-9]{1,5}(h|m|s|ms)){1,4}$'}
          backendRefs:
            type: array
            maxItems: 16
            items:
              type: object
              required: [name]
              properties: {group: {type: string, maxLength: 253}, kind: {type: string, maxLength: 63}, name: *name, port: *port}
              x-kubernetes-validations:
                - rule: has(self.kind) || has(self.port)  # a Service needs a port

# prometheus-operator/prometheus-operator: pkg/apis/monitoring/v1
monitoring.coreos.com/v1/ServiceMonitor:
  required: [selector, endpoints]
  properties:
    selector: {type: object, properties: {matchLabels: *texts}}
    endpoints:
      type: array
      items:
        type: object
        properties:
          port: *text
          path: *text
          interval: *duration
          scheme: {type: string, enum: [http, https]}
          tlsConfig:
            type: object
            properties:
              serverName: *text
              ca:
                type: object
                properties:
                  secret: {type: object, required: [key], properties: {name: *text, key: *text}}

monitoring.coreos.com/v1/PrometheusRule:
  properties:
    groups:
      type: array
      items:
        type: object
        required: [name]
        properties:
          name: *text
          rules:
            type: array
            items:
              type: object
              required: [expr]
              properties: {alert: *text, expr: *text, for: *duration, labels: *texts, annotations: *texts}
