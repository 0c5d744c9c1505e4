{{- /* One rule over the Ingress's paths. Takes (list $ MORE_TO_MATCH BACKEND). */ -}}
{{- define "fitserve.routeRule" -}}
{{- $root := first . -}}
{{- $more := index . 1 -}}
- backendRefs: [{{ last . | toJson }}]
  {{- with $root.Values.httpRoute.timeout }}
  timeouts: {request: {{ quote . }}}
  {{- end }}
  matches:
    {{- range $type, $paths := include "fitserve.publicPaths" (list $root $root.Values.httpRoute) | fromYaml }}
    {{- range $paths }}
    {{- $path := dict "type" (eq $type "Prefix" | ternary "PathPrefix" "Exact") "value" . }}
    - {{ merge (dict "path" $path) $more | toJson }}
    {{- end }}
    {{- end }}
{{- end -}}

{{- if .Values.httpRoute.enabled }}
{{- $name := include "fitserve.name" . }}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "fitserve.labels" (list . "server") | nindent 4 }}
  annotations: {{ toJson .Values.httpRoute.annotations }}
spec:
  parentRefs: {{ toJson .Values.httpRoute.parentRefs }}
  {{- with .Values.httpRoute.hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    {{- if .Values.inferencePool.enabled }}
    # Only a POST gives a model work. The status page and the lists need no picker.
    {{- $pool := dict "group" "inference.networking.k8s.io" "kind" "InferencePool" "name" $name }}
    {{- include "fitserve.routeRule" (list . (dict "method" "POST") $pool) | nindent 4 }}
    {{- end }}
    {{- include "fitserve.routeRule" (list . dict (dict "name" $name "port" (int .Values.service.port))) | nindent 4 }}
{{- end }}
