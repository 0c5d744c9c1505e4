apiVersion: v1
kind: Pod
metadata:
  name: {{ include "fitserve.name" . }}-test
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "fitserve.labels" (list . "test") | nindent 4 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "fitserve.pod" . | nindent 2 }}
  {{- include "fitserve.account" (list . false) | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: ask
      {{- include "fitserve.container" (list . .Values.gpu.enabled) | nindent 6 }}
      {{- include "fitserve.scriptResources" . | nindent 6 }}
      command:
        - python
        - -c
        - |
          {{- .Files.Get "files/ask_server.py" | trim | nindent 10 }}
      args: ["http://{{ include "fitserve.name" . }}:{{ int .Values.service.port }}"]
      {{- if .Values.apiKey.secret }}
      env:
        {{- include "fitserve.secretVariable" (list "FITSERVE_API_KEY" .Values.apiKey) | nindent 8 }}
      {{- end }}
