{{- if .Values.prometheusRule.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "fitserve.name" . }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "fitserve.labels" (list . "server" .Values.prometheusRule.labels) | nindent 4 }}
spec:
  {{- $rules := .Files.Get "files/alerts.yaml" | replace "job=\"fitserve\"" (include "fitserve.series" .) }}
  {{- $rules | replace "docs/operating.md" .Values.prometheusRule.runbookUrl | trim | nindent 2 }}
{{- end }}
