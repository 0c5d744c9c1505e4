{{/* Short enough for the nodes' StatefulSet, whose pods get a label of its name and a hash. */}}
{{- define "fitserve.name" -}}
{{- $name := contains "fitserve" .Release.Name | ternary .Release.Name (printf "%s-fitserve" .Release.Name) -}}
{{- .Values.fullnameOverride | default $name | trunc 47 | trimSuffix "-" -}}
{{- end -}}

{{/* Both take (list $ COMPONENT). */}}
{{- define "fitserve.selector" -}}
app.kubernetes.io/name: fitserve
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{- define "fitserve.labels" -}}
{{ include "fitserve.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end -}}

{{/* HOST:PORT of each node, with commas between. */}}
{{- define "fitserve.nodeEndpoints" -}}
{{- $set := printf "%s-node" (include "fitserve.name" .) -}}
{{- range $index := until (int .Values.nodes.count) -}}
{{ if $index }},{{ end }}{{ $set }}-{{ $index }}.{{ $set }}:{{ int $.Values.nodes.port }}
{{- end -}}
{{- end -}}
