{{- if .Values.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "fitserve.name" . }}-dashboard
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "fitserve.labels" (list . "server" .Values.dashboard.labels) | nindent 4 }}
data:
  fitserve.json: |
    {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
