{{- define "fitserve.scaleTarget" -}}
scaleTargetRef:
  apiVersion: apps/v1
  kind: {{ include "fitserve.kind" . }}
  name: {{ include "fitserve.name" . }}
{{- end -}}

{{- define "fitserve.scaleBehavior" -}}
behavior:
  # The queue is empty as soon as there are just enough pods, and a pod is slow to come back.
  scaleDown:
    stabilizationWindowSeconds: 900
    policies:
      - {type: Pods, value: 1, periodSeconds: 300}
{{- end -}}

{{- $scaling := .Values.autoscaling }}
{{- if $scaling.enabled }}
apiVersion: {{ $scaling.keda.enabled | ternary "keda.sh/v1alpha1" "autoscaling/v2" }}
kind: {{ $scaling.keda.enabled | ternary "ScaledObject" "HorizontalPodAutoscaler" }}
metadata:
  name: {{ include "fitserve.name" . }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "fitserve.labels" (list . "server") | nindent 4 }}
spec:
  {{- include "fitserve.scaleTarget" . | nindent 2 }}
  {{- if $scaling.keda.enabled }}
  minReplicaCount: {{ int $scaling.minReplicas }}
  maxReplicaCount: {{ int $scaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      {{- include "fitserve.scaleBehavior" . | nindent 6 }}
  triggers:
    - type: prometheus
      metricType: AverageValue
      {{- /* KEDA would otherwise take a server that is not scraped for an idle one. */}}
      {{- $metadata := dict "ignoreNullValues" "false" }}
      {{- $_ := set $metadata "serverAddress" $scaling.keda.prometheusUrl }}
      {{- $_ := set $metadata "query" (printf "sum(fitserve_requests_waiting{%s})" (include "fitserve.series" .)) }}
      {{- $_ := set $metadata "threshold" (int $scaling.waitingPerPod | toString) }}
      metadata:
        {{- mergeOverwrite $metadata $scaling.keda.metadata | toYaml | nindent 8 }}
      {{- with $scaling.keda.authenticationRef }}
      authenticationRef: {{ toJson . }}
      {{- end }}
  {{- else }}
  minReplicas: {{ int $scaling.minReplicas }}
  maxReplicas: {{ int $scaling.maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric:
          name: fitserve_requests_waiting
        target:
          type: AverageValue
          averageValue: {{ quote $scaling.waitingPerPod }}
  {{- include "fitserve.scaleBehavior" . | nindent 2 }}
  {{- end }}
{{- end }}
