{{/* OpenTelemetry's variables, but for those that `env` has. */}}
{{- define "fitserve.tracingVariables" -}}
{{- $attributes := printf "k8s.namespace.name=%s,k8s.pod.name=$(POD_NAME)" .Release.Namespace -}}
{{- $variables := list
  (dict "name" "POD_NAME" "valueFrom" (dict "fieldRef" (dict "fieldPath" "metadata.name")))
  (dict "name" "OTEL_EXPORTER_OTLP_ENDPOINT" "value" .Values.tracing.endpoint)
  (dict "name" "OTEL_SERVICE_NAME" "value" (include "fitserve.name" .))
  (dict "name" "OTEL_RESOURCE_ATTRIBUTES" "value" $attributes)
-}}
{{- $taken := list -}}
{{- range .Values.env }}{{ $taken = append $taken .name }}{{ end -}}
{{- range $variables }}
{{- if not (has .name $taken) }}
- {{ toJson . }}
{{- end }}
{{- end }}
{{- end -}}
