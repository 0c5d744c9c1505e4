{{/* Not empty if the server is sure to have an API key. It does not start with an empty one. */}}
{{- define "fitserve.hasKey" -}}
{{- if or .Values.apiKey.secret .Values.config.api_key_file }}true{{ end -}}
{{- range .Values.env -}}
{{- $namesKey := has .name (list "FITSERVE_API_KEY" "FITSERVE_API_KEY_FILE" "LLAMA_API_KEY") -}}
{{- $mayBeMissing := toJson .valueFrom | contains "\"optional\":true" -}}
{{- if and $namesKey (or .value .valueFrom) (not $mayBeMissing) }}true{{ end -}}
{{- end -}}
{{- end -}}

{{/* What opens the server beyond the cluster, in words. Empty if nothing does. */}}
{{- define "fitserve.exposure" -}}
{{- if .Values.ingress.enabled -}}
an Ingress
{{- else if has .Values.service.type (list "LoadBalancer" "NodePort") -}}
a {{ .Values.service.type }} Service
{{- end -}}
{{- end -}}
