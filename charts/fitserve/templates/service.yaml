apiVersion: v1
kind: Service
metadata:
  name: {{ include "fitserve.name" . }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "fitserve.labels" (list . "server") | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "fitserve.selector" (list . "server") | nindent 4 }}
  ports:
    - name: http
      port: {{ int .Values.service.port }}
      targetPort: http
      {{- if .Values.tls.secret }}
      appProtocol: https
      {{- end }}
