{{- if .Values.prometheusRule.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "fitserve.name" . }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "fitserve.labels" (list . "server") | nindent 4 }}
    {{- with .Values.prometheusRule.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  {{- /* A ServiceMonitor's job is its Service's name. */}}
  {{- $release := printf "job=%q, namespace=%q" (include "fitserve.name" .) .Release.Namespace }}
  {{- $rules := .Files.Get "files/alerts.yaml" | replace "job=\"fitserve\"" $release }}
  {{- $rules | replace "docs/operating.md" .Values.prometheusRule.runbookUrl | trim | nindent 2 }}
{{- end }}
