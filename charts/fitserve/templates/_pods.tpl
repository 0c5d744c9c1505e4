{{/* What every pod has, for the restricted Pod Security profile. */}}
{{- define "fitserve.pod" -}}
# A Service named fitserve would otherwise set FITSERVE_PORT=tcp://...
enableServiceLinks: false
automountServiceAccountToken: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . | quote }}
  {{- end }}
{{- end }}
{{- end -}}

{{/* What every container has. Takes (list $ WITH_GPU). */}}
{{- define "fitserve.container" -}}
{{- $root := first . -}}
{{- $variant := last . | ternary $root.Values.gpu.variant "cpu" -}}
{{- $tag := $root.Values.image.tag | default (printf "%s-%s" $root.Chart.AppVersion $variant) -}}
image: {{ printf "%s:%s" $root.Values.image.repository $tag | quote }}
imagePullPolicy: {{ $root.Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
{{- end -}}

{{/* Both take (list $ VALUES GPU_COUNT), where VALUES is the server's or the nodes'. */}}
{{- define "fitserve.resources" -}}
{{- $resources := index . 1 | pluck "resources" | first | default dict | deepCopy -}}
{{- if last . -}}
{{- $_ := merge $resources (dict "limits" (dict (first .).Values.gpu.resource (last .))) -}}
{{- end -}}
resources: {{- toYaml $resources | nindent 2 }}
{{- end -}}

{{- define "fitserve.placement" -}}
{{- $gpu := (first .).Values.gpu -}}
{{- $values := index . 1 -}}
{{- $tolerations := $values.tolerations -}}
{{- if last . -}}
{{- $tolerations = append $tolerations (dict "key" $gpu.resource "operator" "Exists" "effect" "NoSchedule") -}}
{{- end -}}
tolerations: {{ toJson $tolerations }}
nodeSelector: {{ toJson $values.nodeSelector }}
affinity: {{ toJson $values.affinity }}
{{- if and (last .) $gpu.runtimeClassName }}
runtimeClassName: {{ $gpu.runtimeClassName | quote }}
{{- end }}
{{- end -}}

{{/* A variable from a Secret. Takes (list NAME REFERENCE). */}}
{{- define "fitserve.secretVariable" -}}
- name: {{ first . }}
  valueFrom:
    secretKeyRef:
      name: {{ (last .).secret | quote }}
      key: {{ (last .).key | quote }}
{{- end -}}

{{- define "fitserve.scriptResources" -}}
resources:
  requests: {cpu: 10m, memory: 64Mi}
  limits: {memory: 64Mi}
{{- end -}}
