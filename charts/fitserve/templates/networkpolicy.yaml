{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "fitserve.name" . }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "fitserve.labels" (list . "server") | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "fitserve.selector" (list . "server") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: http
      from:
        - podSelector:
            matchLabels:
              {{- include "fitserve.selector" (list . "test") | nindent 14 }}
        {{- if .Values.inferencePool.enabled }}
        - podSelector:
            matchLabels:
              {{- include "fitserve.selector" (list . "picker") | nindent 14 }}
        {{- end }}
        {{- with .Values.networkPolicy.from }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
