{{- if .Values.ingress.enabled }}
{{- /* An Ingress cannot exclude a path, so this lists all but those that steer. */}}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ include "fitserve.name" . }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "fitserve.labels" (list . "server") | nindent 4 }}
  {{- $toHttps := empty .Values.tls.secret | ternary dict (dict "nginx.ingress.kubernetes.io/backend-protocol" "HTTPS") }}
  annotations: {{ mergeOverwrite $toHttps .Values.ingress.annotations | toJson }}
spec:
  {{- with .Values.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with .Values.ingress.tlsSecret }}
  tls:
    - secretName: {{ quote . }}
      hosts: [{{ quote $.Values.ingress.host }}]
  {{- end }}
  rules:
    - host: {{ quote .Values.ingress.host }}
      http:
        paths:
          {{- range $type, $paths := include "fitserve.publicPaths" (list . .Values.ingress) | fromYaml }}
          {{- range $paths }}
          - path: {{ . }}
            pathType: {{ $type }}
            backend:
              service:
                name: {{ include "fitserve.name" $ }}
                port: {name: http}
          {{- end }}
          {{- end }}
{{- end }}
