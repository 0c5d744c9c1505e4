{{- /* Values that are each valid, but not together. */ -}}
{{- $several := or .Values.autoscaling.enabled (gt (int .Values.replicas) 1) -}}
{{- if and $several .Values.nodes.count -}}
{{- fail "a node serves one client at a time: with nodes, keep replicas at 1 and autoscaling off" -}}
{{- end -}}
{{- if and .Values.nodes.count .Values.strategy (ne (toString .Values.strategy.type) "Recreate") -}}
{{- fail "a node serves one client at a time: with nodes, the strategy must be Recreate" -}}
{{- end -}}
{{- if and .Values.nodes.count .Values.config.rpc -}}
{{- fail "set nodes.count for nodes in this release, or config.rpc for others, but not both" -}}
{{- end -}}
{{- if and $several .Values.persistence.enabled -}}
{{- fail "the persistence claim is one pod's: for several replicas, turn it off and share the model through model.claim" -}}
{{- end -}}
{{- if and .Values.persistence.existingClaim (not .Values.persistence.enabled) -}}
{{- fail "persistence.existingClaim is used only with persistence.enabled=true" -}}
{{- end -}}
{{- if and .Values.model.path (not .Values.model.claim) -}}
{{- fail "model.path is a file in a claim: name it in model.claim" -}}
{{- end -}}
{{- if gt (int .Values.autoscaling.minReplicas) (int .Values.autoscaling.maxReplicas) -}}
{{- fail "autoscaling.minReplicas is above autoscaling.maxReplicas" -}}
{{- end -}}
{{- $exposure := include "fitserve.exposure" . -}}
{{- if and $exposure (not (include "fitserve.hasKey" .)) (not .Values.exposeWithoutKey) -}}
{{- fail (printf "%s without an API key lets anyone who reaches it use the server: name a Secret in apiKey.secret, or set exposeWithoutKey=true if you mean that" $exposure) -}}
{{- end -}}
