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
      args: ["{{ include "fitserve.scheme" . }}://{{ include "fitserve.name" . }}:{{ int .Values.service.port }}"]
      {{- if or .Values.apiKey.secret .Values.tls.secret }}
      env:
        {{- if .Values.apiKey.secret }}
        {{- $firstKey := dict "secret" .Values.apiKey.secret "key" (first .Values.apiKey.names | default .Values.apiKey.key) }}
        {{- include "fitserve.secretVariable" (list "FITSERVE_API_KEY" $firstKey) | nindent 8 }}
        {{- end }}
        {{- with .Values.tls.secret }}
        {{- include "fitserve.secretVariable" (list "TRUSTED_CERTIFICATES" (dict "secret" . "key" $.Values.tls.caKey)) | nindent 8 }}
        - name: CERTIFIED_NAME
          value: {{ include "fitserve.certifiedName" $ | quote }}
        {{- end }}
      {{- end }}
