{{/* What every pod has. */}}
{{- define "fitserve.pod" -}}
# A Service named fitserve would otherwise set FITSERVE_PORT=tcp://...
enableServiceLinks: false
securityContext:
  {{- toYaml .Values.podSecurityContext | nindent 2 }}
{{- with .Values.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . | quote }}
  {{- end }}
{{- end }}
{{- end -}}

{{/* The service account of a pod that runs fitserve's image. Takes (list $ WITH_TOKEN). */}}
{{- define "fitserve.account" -}}
{{- $account := (first .).Values.serviceAccount -}}
automountServiceAccountToken: {{ last . }}
{{- if or $account.create $account.name }}
serviceAccountName: {{ $account.name | default (include "fitserve.name" (first .)) | quote }}
{{- end }}
{{- end -}}

{{/* What the restricted Pod Security profile asks of a container. */}}
{{- define "fitserve.restricted" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
{{- end -}}

{{/* What every container of fitserve's image has. Takes (list $ WITH_GPU). */}}
{{- define "fitserve.container" -}}
{{- $root := first . -}}
{{- $image := $root.Values.image -}}
{{- $variant := last . | ternary $root.Values.gpu.variant "cpu" -}}
{{- $tag := $image.tag | default (printf "%s-%s" $root.Chart.AppVersion $variant) -}}
{{- $version := empty $image.digest | ternary (printf ":%s" $tag) (printf "@%s" $image.digest) -}}
image: {{ print $image.repository $version | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
{{ include "fitserve.restricted" . }}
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
