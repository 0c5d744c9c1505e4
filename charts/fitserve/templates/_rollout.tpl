{{/* Not empty if more than one server may run. */}}
{{- define "fitserve.several" -}}
{{- if or .Values.autoscaling.enabled (gt (int .Values.replicas) 1) }}true{{ end -}}
{{- end -}}

{{/* Only a StatefulSet gives each replica a claim that outlives its pod. */}}
{{- define "fitserve.kind" -}}
{{- if and .Values.persistence.enabled (or .Values.persistence.perReplica (include "fitserve.several" .)) -}}
StatefulSet
{{- else -}}
Deployment
{{- end -}}
{{- end -}}

{{/* The fewest servers that run. */}}
{{- define "fitserve.fewest" -}}
{{- .Values.autoscaling.enabled | ternary .Values.autoscaling.minReplicas .Values.replicas | int -}}
{{- end -}}

{{/* The value that names what a new pod cannot have until the old one is gone. Empty if there is nothing. */}}
{{- define "fitserve.handedOver" -}}
{{- $alone := not (include "fitserve.several" .) -}}
{{- if .Values.nodes.count -}}
nodes
{{- else if .Values.persistence.enabled -}}
persistence
{{- else if and $alone .Values.model.claim (not .Values.model.shared) -}}
model.claim
{{- else if and .Values.gpu.enabled (not .Values.gpu.spare) -}}
gpu
{{- end -}}
{{- end -}}

{{/* A Deployment's strategy. */}}
{{- define "fitserve.strategy" -}}
{{- $handedOver := include "fitserve.handedOver" . -}}
{{- $othersServe := gt (include "fitserve.fewest" . | int) 1 -}}
{{- if .Values.strategy -}}
{{ toYaml .Values.strategy }}
{{- else if and $handedOver (not (include "fitserve.several" .)) -}}
type: Recreate
{{- else if or $handedOver (and .Values.gpu.enabled $othersServe) -}}
type: RollingUpdate
rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
{{- else -}}
type: RollingUpdate
rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
{{- end -}}
{{- end -}}

{{/* What an upgrade does to the service, for the notes. */}}
{{- define "fitserve.upgradeNote" -}}
{{- $handedOver := include "fitserve.handedOver" . -}}
{{- if .Values.strategy -}}
An upgrade follows the strategy that you set.
{{- else if gt (include "fitserve.fewest" . | int) 1 -}}
An upgrade replaces one pod at a time, while the others serve.
{{- else if $handedOver -}}
An upgrade of a lone pod has a gap in service: the old pod must stop before the new one can
{{- if eq $handedOver "nodes" }} use the nodes.
{{- else if eq $handedOver "persistence" }} mount its claim.
Two replicas have no gap, and nor has one without persistence.
{{- else if eq $handedOver "model.claim" }} mount model.claim.
If pods on several machines can mount that at once, set model.shared=true.
{{- else }} have its GPU.
If the cluster gets a spare one, set gpu.spare=true.
{{- end }}
{{- else if .Values.gpu.enabled -}}
An upgrade starts the new pod before it stops the old one, so it needs a spare GPU.
Without one the new pod stays Pending and the old one serves on. Then set gpu.spare=false, and accept a gap in service.
{{- else -}}
An upgrade starts the new pod before it stops the old one.
{{- end -}}
{{- end -}}

{{- define "fitserve.claimSpec" -}}
accessModes: [ReadWriteOnce]
{{- with .Values.persistence.storageClass }}
storageClassName: {{ quote . }}
{{- end }}
resources:
  requests:
    storage: {{ .Values.persistence.size }}
{{- end -}}
