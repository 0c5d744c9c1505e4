# What the Ingress routes, by pathType: every path of the server but those that steer it.
Prefix:
  - /v1
  - /api
  - /v2
  - /chat/completions
  - /responses
  - /status-page
Exact:
  - /
  - /apply-template
  - /audio/transcriptions
  - /completion
  - /completions
  - /detokenize
  - /docs
  - /embedding
  - /embeddings
  - /health
  - /infill
  - /lora-adapters
  - /metrics
  - /metrics/picker
  - /models
  - /props
  - /readyz
  - /rerank
  - /reranking
  - /slots
  - /status
  - /tokenize
# Some versions of ingress-nginx refuse a dot in a path of the other types.
ImplementationSpecific:
  - /openapi.json
