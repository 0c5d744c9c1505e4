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
{{- else if .Values.httpRoute.enabled -}}
an HTTPRoute
{{- else if .Values.inferencePool.enabled -}}
an InferencePool
{{- else if has .Values.service.type (list "LoadBalancer" "NodePort") -}}
a {{ .Values.service.type }} Service
{{- end -}}
{{- end -}}

{{/* The paths that are routed from outside, by an Ingress's pathType. Takes (list $ VALUES) of the Ingress or route. */}}
{{- define "fitserve.publicPaths" -}}
{{- range $type, $paths := (first .).Files.Get "files/ingress-paths.yaml" | fromYaml }}
{{ $type }}:
  {{- range $paths }}
  {{- if or (last $).metrics (not (hasPrefix "/metrics" .)) }}
  - {{ . }}
  {{- end }}
  {{- end }}
{{- end }}
{{- end -}}

{{- define "fitserve.scheme" -}}
{{- empty .Values.tls.secret | ternary "http" "https" -}}
{{- end -}}

{{/* The name that the server's certificate is checked for. Prometheus knows a pod only by its address. */}}
{{- define "fitserve.certifiedName" -}}
{{- .Values.tls.serverName | default (printf "%s.%s.svc" (include "fitserve.name" .) .Release.Namespace) -}}
{{- end -}}

{{/* The variables that carry the API keys. Takes apiKey. Kubernetes fills in each $(NAME). */}}
{{- define "fitserve.keyVariables" -}}
{{- $named := list -}}
{{- range $index, $name := .names -}}
{{- $variable := printf "NAMED_KEY_%d" $index -}}
{{- $named = printf "%s: $(%s)" $name $variable | append $named -}}
{{ include "fitserve.secretVariable" (list $variable (dict "secret" $.secret "key" $name)) }}
{{ end -}}
{{- if $named -}}
- name: FITSERVE_API_KEY
  value: {{ join "," $named | quote }}
{{- else -}}
{{ include "fitserve.secretVariable" (list "FITSERVE_API_KEY" .) }}
{{- end -}}
{{- end -}}
