{{- /* Values that are each valid, but not together. */ -}}
{{- $several := include "fitserve.several" . -}}
{{- if and $several .Values.nodes.count -}}
{{- fail "a node serves one client at a time: with nodes, keep replicas at 1 and autoscaling off" -}}
{{- end -}}
{{- if and .Values.nodes.count .Values.strategy (ne (toString .Values.strategy.type) "Recreate") -}}
{{- fail "a node serves one client at a time: with nodes, the strategy must be Recreate" -}}
{{- end -}}
{{- if and .Values.nodes.count .Values.config.rpc -}}
{{- fail "set nodes.count for nodes in this release, or config.rpc for others, but not both" -}}
{{- end -}}
{{- $hasClaimEach := eq (include "fitserve.kind" .) "StatefulSet" -}}
{{- if and $hasClaimEach .Values.persistence.existingClaim -}}
{{- fail "persistence.existingClaim is one pod's: leave it out, and each replica gets a claim of its own" -}}
{{- end -}}
{{- if and $hasClaimEach .Values.strategy -}}
{{- fail "replicas with a claim each are replaced one at a time: leave strategy out" -}}
{{- end -}}
{{- if and .Values.image.digest .Values.nodes.count (ne .Values.gpu.enabled (gt (int .Values.nodes.gpus) 0)) -}}
{{- fail "image.digest names one image, but the server and the nodes need different variants: use tags, or give both a GPU or neither" -}}
{{- end -}}
{{- if and .Values.autoscaling.keda.enabled (not .Values.autoscaling.enabled) -}}
{{- fail "autoscaling.keda is used only with autoscaling.enabled=true" -}}
{{- end -}}
{{- if and .Values.persistence.existingClaim (not .Values.persistence.enabled) -}}
{{- fail "persistence.existingClaim is used only with persistence.enabled=true" -}}
{{- end -}}
{{- if and .Values.apiKey.names (not .Values.apiKey.secret) -}}
{{- fail "apiKey.names are entries of a Secret: name it in apiKey.secret" -}}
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
