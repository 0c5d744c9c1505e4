image:
  # No image is published: build the Dockerfile, push it, and name it here.
  repository: fitserve
  # Empty means VERSION-cpu, or VERSION-cuda or VERSION-vulkan for pods with a GPU.
  tag: ""
  # sha256:..., which is used instead of the tag.
  digest: ""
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
  # true if pods on several machines can mount that claim at once. A lone pod is then upgraded without a gap.
  shared: false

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
  # Whether the cluster has GPUs for one more pod during an upgrade. false stops a lone pod before its successor starts.
  spare: true

# Existing Secrets, and the entry to read in each.
apiKey:
  secret: ""
  key: api-key
  # Entries to read instead, one key in each. Requests are counted and logged under these names.
  names: []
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
  # Several replicas, or autoscaling, make a StatefulSet with a claim for each. true does so for one replica too.
  perReplica: false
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
# A Deployment's. Empty means a rolling update, unless a lone pod holds something that its successor needs.
strategy: {}
# How long the download and the first load may take.
startupSeconds: 3600
# A new pod stays unready while one of its models has failed or is not downloaded, so it replaces no pod that works.
startupNeedsEveryModel: true
# How long running answers get when a pod stops. The grace period follows from it.
drainSeconds: 30

listen:
  # "::" in an IPv6 cluster.
  host: 0.0.0.0
  port: 8080

# The server itself speaks HTTPS. For TLS that ends at an Ingress, see ingress.tlsSecret.
tls:
  # An existing Secret of the type kubernetes.io/tls.
  secret: ""
  # A name in its certificate, which Prometheus and `helm test` check. Empty means SERVICE.NAMESPACE.svc.
  serverName: ""
  # The entry that they trust. ca.crt, where the Secret has one, also holds across a renewal.
  caKey: tls.crt

tracing:
  # Of a receiver of OTLP over HTTP, as in http://collector.monitoring:4318. OpenTelemetry's other variables go in `env`.
  endpoint: ""

# Without apiKey, the chart refuses whatever opens the server beyond the cluster. true says that you mean it.
exposeWithoutKey: false

service:
  # A LoadBalancer or a NodePort serves every path, /metrics included.
  type: ClusterIP
  port: 8080
  annotations: {}

fullnameOverride: ""
# For every object and pod.
commonLabels: {}

# These three are for every pod.
priorityClassName: ""
# The defaults meet the restricted profile, and null removes one. A Vulkan pod needs its device's group in supplementalGroups.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
serviceAccount:
  create: false
  # Empty means the release's name if it is created, and otherwise the namespace's default.
  name: ""
  annotations: {}
  # true gives the server's pods its token, which fitserve itself never uses.
  automount: false

# These are for the server's pods.
podLabels: {}
podAnnotations: {}
env: []
envFrom: []
extraVolumes: []
extraVolumeMounts: []
# They can mount the volume `data`. One without a securityContext gets the server's.
initContainers: []
nodeSelector: {}
tolerations: []
affinity: {}
# One without a labelSelector selects the server's pods.
topologySpreadConstraints: []

# It never routes to /limits, /models/load, /models/unload or /models/forget.
ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  # true routes /metrics too, which needs no key.
  metrics: false
  annotations: {}

# The same paths, for Gateway API 1.2 or later.
httpRoute:
  enabled: false
  # As in [{name: my-gateway, namespace: gateways}].
  parentRefs: []
  hostnames: []
  metrics: false
  # For a whole answer. 0s is none, and "" leaves it to the gateway, which may cut answers after 15 s.
  timeout: 0s
  annotations: {}

# An InferencePool and its endpoint picker, which prefers pods that are not degraded. httpRoute sends it every POST.
inferencePool:
  enabled: false
  picker:
    image: ghcr.io/llm-d/llm-d-router-endpoint-picker:v0.10.0
    # More flags, such as --secure-serving=false for a gateway that calls it without TLS.
    args: []
    resources:
      requests:
        cpu: 500m
        memory: 512Mi
      limits:
        memory: 2Gi

networkPolicy:
  enabled: false
  # Who may reach the server. Add your ingress controller or gateway, and Prometheus.
  from:
    - podSelector: {}

podDisruptionBudget:
  enabled: false
  maxUnavailable: 1

# Needs KEDA, or prometheus-adapter with the rule in files/prometheus-adapter.yaml.
autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 4
  # Over all of a pod's models.
  waitingPerPod: 2
  keda:
    enabled: false
    # Of a Prometheus that scrapes the serviceMonitor.
    prometheusUrl: ""
    # More of the trigger's metadata, such as authModes, or a query in place of the chart's.
    metadata: {}
    authenticationRef: {}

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
