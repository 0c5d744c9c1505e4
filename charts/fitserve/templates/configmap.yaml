apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "fitserve.name" . }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "fitserve.labels" (list . "server") | nindent 4 }}
data:
  fitserve.toml: |
    {{- include "fitserve.toml" . | nindent 4 }}
