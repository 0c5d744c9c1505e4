{{/* Helm's toToml writes 8192 as 8192.0. JSON's scalars and lists are valid TOML. */}}
{{- define "fitserve.tomlKeys" -}}
{{- range $key, $value := . }}
{{- if kindIs "map" $value }}
{{- range $device, $size := $value }}
{{ $key }}.{{ toJson $device }} = {{ toJson $size }}
{{- end }}
{{- else if not (kindIs "invalid" $value) }}
{{ $key }} = {{ toJson $value }}
{{- end }}
{{- end }}
{{- end -}}

{{- define "fitserve.toml" -}}
{{- $config := omit .Values.config "models" -}}
{{- if not (or .Values.config.models .Values.config.models_dir) -}}
{{- $_ := set $config "model" (empty .Values.model.path | ternary .Values.model.hub (printf "/models/%s" .Values.model.path)) -}}
{{- end -}}
{{- if .Values.nodes.count -}}
{{- $_ := set $config "rpc" (include "fitserve.nodeEndpoints" . | splitList ",") -}}
{{- end -}}
{{- /* Without a key, the server takes a web page's requests only under a name that it knows as its own. */ -}}
{{- $names := .Values.httpRoute.enabled | ternary .Values.httpRoute.hostnames list -}}
{{- if .Values.ingress.enabled -}}
{{- $names = append $names .Values.ingress.host -}}
{{- end -}}
{{- if and $names (not (include "fitserve.hasKey" .)) -}}
{{- $hosts := $config.allowed_hosts | default list | toStrings -}}
{{- $_ := set $config "allowed_hosts" (concat $hosts $names | uniq) -}}
{{- end -}}
{{- include "fitserve.tomlKeys" $config | trim }}
{{- range .Values.config.models }}

[[models]]
{{- include "fitserve.tomlKeys" . }}
{{- end }}
{{- end -}}
