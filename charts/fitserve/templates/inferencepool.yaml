{{- define "fitserve.pickerMetadata" -}}
metadata:
  name: {{ include "fitserve.name" . }}-picker
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "fitserve.labels" (list . "picker") | nindent 4 }}
{{- end -}}

{{- if .Values.inferencePool.enabled }}
{{- $name := include "fitserve.name" . }}
{{- $picker := .Values.inferencePool.picker }}
{{- $config := .Files.Get "files/endpoint-picker.yaml" | replace "scheme: http" (print "scheme: " (include "fitserve.scheme" .)) }}
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "fitserve.labels" (list . "server") | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "fitserve.selector" (list . "server") | nindent 6 }}
  targetPorts:
    - number: {{ int .Values.listen.port }}
  endpointPickerRef:
    name: {{ $name }}-picker
    port: {number: 9002}
    # While the picker is down, any pod is better than none.
    failureMode: FailOpen
---
apiVersion: v1
kind: ConfigMap
{{ include "fitserve.pickerMetadata" . }}
data:
  picker.yaml: |
    {{- $config | trim | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
{{ include "fitserve.pickerMetadata" . }}
spec:
  selector:
    matchLabels:
      {{- include "fitserve.selector" (list . "picker") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "fitserve.labels" (list . "picker") | nindent 8 }}
      annotations:
        checksum/config: {{ sha256sum $config | quote }}
    spec:
      {{- include "fitserve.pod" . | nindent 6 }}
      serviceAccountName: {{ $name }}-picker
      # Answers pass through it.
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 15 }}
      containers:
        - name: picker
          image: {{ quote $picker.image }}
          {{- include "fitserve.restricted" . | nindent 10 }}
          resources: {{ toJson $picker.resources }}
          args:
            - --pool-name={{ $name }}
            - --pool-namespace={{ .Release.Namespace }}
            - --pool-group=inference.networking.k8s.io
            - --config-file=/etc/picker/picker.yaml
            - --zap-encoder=json
            - --tracing=false
            {{- range $picker.args }}
            - {{ quote . }}
            {{- end }}
          ports:
            - {name: grpc, containerPort: 9002}
          readinessProbe:
            grpc: {port: 9003, service: inference-extension}
            periodSeconds: 2
          volumeMounts:
            - {name: config, mountPath: /etc/picker, readOnly: true}
      volumes:
        - name: config
          configMap:
            name: {{ $name }}-picker
---
apiVersion: v1
kind: Service
{{ include "fitserve.pickerMetadata" . }}
spec:
  selector:
    {{- include "fitserve.selector" (list . "picker") | nindent 4 }}
  ports:
    - {name: grpc, port: 9002, appProtocol: http2}
---
apiVersion: v1
kind: ServiceAccount
{{ include "fitserve.pickerMetadata" . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "fitserve.pickerMetadata" . }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  - apiGroups: [inference.networking.k8s.io]
    resources: [inferencepools]
    verbs: [get, list, watch]
  - apiGroups: [llm-d.ai, inference.networking.x-k8s.io]
    resources: [inferenceobjectives, inferencemodelrewrites]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ include "fitserve.pickerMetadata" . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-picker}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-picker, namespace: {{ .Release.Namespace }}}
{{- end }}
