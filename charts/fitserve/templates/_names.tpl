{{/* fitserve, or the alias under which a parent chart holds it, so that two of them share no name. */}}
{{- define "fitserve.chart" -}}
{{- .Chart.Name | lower | replace "_" "-" -}}
{{- end -}}

{{/* Short enough for the nodes' StatefulSet, whose pods get a label of its name and a hash. */}}
{{- define "fitserve.name" -}}
{{- $chart := include "fitserve.chart" . -}}
{{- $name := printf "%s-%s" .Release.Name $chart -}}
{{- if and (eq $chart "fitserve") (contains "fitserve" .Release.Name) -}}
{{- $name = .Release.Name -}}
{{- end -}}
{{- .Values.fullnameOverride | default $name | trunc 47 | trimSuffix "-" -}}
{{- end -}}

{{/* Takes (list $ COMPONENT). */}}
{{- define "fitserve.selector" -}}
app.kubernetes.io/name: {{ include "fitserve.chart" (first .) }}
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ index . 1 }}
{{- end -}}

{{/* Takes (list $ COMPONENT MORE_LABELS...). Of two labels with one name, the chart's wins, then the more particular. */}}
{{- define "fitserve.labels" -}}
{{- $root := first . -}}
{{- $labels := include "fitserve.selector" . | fromYaml -}}
{{- $_ := set $labels "app.kubernetes.io/version" $root.Chart.AppVersion -}}
{{- $_ := set $labels "app.kubernetes.io/managed-by" $root.Release.Service -}}
{{- range append (slice . 2) $root.Values.commonLabels -}}
{{- $labels = merge $labels (. | default dict) -}}
{{- end -}}
{{- toYaml $labels -}}
{{- end -}}

{{/* This release's series in Prometheus. A ServiceMonitor's job is its Service's name. */}}
{{- define "fitserve.series" -}}
{{- printf "job=%q, namespace=%q" (include "fitserve.name" .) .Release.Namespace -}}
{{- end -}}

{{/* HOST:PORT of each node, with commas between. */}}
{{- define "fitserve.nodeEndpoints" -}}
{{- $set := printf "%s-node" (include "fitserve.name" .) -}}
{{- range $index := until (int .Values.nodes.count) -}}
{{ if $index }},{{ end }}{{ $set }}-{{ $index }}.{{ $set }}:{{ int $.Values.nodes.port }}
{{- end -}}
{{- end -}}
