image:
  # No image is published: build the Dockerfile, push it, and name it here.
  repository: fitserve
  # Empty means VERSION-cpu, or VERSION-cuda or VERSION-vulkan for pods with a GPU.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Left out of the configuration when `config` has `models` or `models_dir`.
model:
  # org/repo[:QUANT]
  hub: HuggingFaceTB/SmolLM2-135M-Instruct
  # An existing PersistentVolumeClaim, mounted read-only at /models.
  claim: ""
  # A GGUF file in that claim, served instead of `hub`.
  path: ""

# Keys of the configuration file, such as `context: 32k`. A change rolls the pods.
config:
  log_format: json

gpu:
  enabled: false
  count: 1
  resource: nvidia.com/gpu
  # The image's variant: cuda or vulkan.
  variant: cuda
  runtimeClassName: ""

# Existing Secrets, and the entry to read in each.
apiKey:
  secret: ""
  key: api-key
# Without it, nobody can load, unload or change limits.
adminKey:
  secret: ""
  key: admin-key
hubToken:
  secret: ""
  key: token

# The ledger and the downloads. Without a claim they outlive a container's restart, but not the pod.
persistence:
  enabled: false
  existingClaim: ""
  size: 50Gi
  storageClass: ""

# The model is fitted to the memory limit, so raise it for a larger one.
resources:
  requests:
    cpu: 1
    memory: 4Gi
  limits:
    memory: 4Gi

replicas: 1
# Empty means Recreate for one replica that holds a GPU, a claim or nodes, and otherwise a rolling update.
strategy: {}
# How long the download and the first load may take.
startupSeconds: 3600
# How long running answers get when a pod stops. The grace period follows from it.
drainSeconds: 30

listen:
  # "::" in an IPv6 cluster.
  host: 0.0.0.0
  port: 8080

# Without apiKey, the chart refuses an Ingress, a LoadBalancer or a NodePort. true says that you mean it.
exposeWithoutKey: false

service:
  # A LoadBalancer or a NodePort serves every path, /metrics included.
  type: ClusterIP
  port: 8080
  annotations: {}

fullnameOverride: ""
env: []
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}

# It never routes to /limits, /models/load, /models/unload or /models/forget.
ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  # true routes /metrics too, which needs no key.
  metrics: false
  annotations: {}

networkPolicy:
  enabled: false
  # Who may reach the server. Add your ingress controller and Prometheus.
  from:
    - podSelector: {}

podDisruptionBudget:
  enabled: false
  maxUnavailable: 1

# Needs an adapter that serves fitserve_requests_waiting as a pods metric.
autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 4
  waitingPerPod: 2

serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}

prometheusRule:
  enabled: false
  labels: {}
  # Where your readers find the operating page.
  runbookUrl: docs/operating.md

dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"

# Pods that lend their memory to the server. They have no authentication, so a NetworkPolicy always guards them.
nodes:
  count: 0
  port: 50052
  # GPUs for each node, of the kind under `gpu`. With 0, a node offers its CPU and RAM.
  gpus: 0
  # How long a starting server waits for them before it goes on with those that answer.
  waitSeconds: 300
  # More flags for `fitserve node`.
  args: []
  resources:
    requests:
      cpu: 1
      memory: 4Gi
    limits:
      memory: 4Gi
  nodeSelector: {}
  tolerations: []
  affinity: {}
