{{- $gpus := .Values.gpu.enabled | ternary (int .Values.gpu.count) 0 -}}
{{- $isDeployment := eq (include "fitserve.kind" .) "Deployment" -}}
{{- /* How long a proxy may take to learn that a pod has come or gone. */ -}}
{{- $routingSeconds := 5 -}}
{{- $exitSeconds := 10 -}}
{{- $scheme := include "fitserve.scheme" . | upper -}}
apiVersion: apps/v1
kind: {{ include "fitserve.kind" . }}
metadata:
  name: {{ include "fitserve.name" . }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "fitserve.labels" (list . "server") | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  minReadySeconds: {{ $routingSeconds }}
  {{- if $isDeployment }}
  progressDeadlineSeconds: {{ add .Values.startupSeconds 600 }}
  strategy:
    {{- include "fitserve.strategy" . | nindent 4 }}
  {{- else }}
  serviceName: {{ include "fitserve.name" . }}
  # So that one replica's download does not hold up the next. An upgrade still replaces one at a time.
  podManagementPolicy: Parallel
  volumeClaimTemplates:
    - metadata:
        name: data
        # These can never change, so they hold no version and none of commonLabels.
        labels:
          {{- include "fitserve.selector" (list . "server") | nindent 10 }}
      spec:
        {{- include "fitserve.claimSpec" . | nindent 8 }}
  {{- end }}
  selector:
    matchLabels:
      {{- include "fitserve.selector" (list . "server") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "fitserve.labels" (list . "server" .Values.podLabels) | nindent 8 }}
      annotations:
        checksum/config: {{ include "fitserve.toml" . | sha256sum | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      {{- include "fitserve.pod" . | nindent 6 }}
      {{- include "fitserve.account" (list . .Values.serviceAccount.automount) | nindent 6 }}
      {{- include "fitserve.placement" (list . .Values $gpus) | nindent 6 }}
      {{- with .Values.topologySpreadConstraints }}
      {{- $servers := dict "matchLabels" (include "fitserve.selector" (list $ "server") | fromYaml) }}
      topologySpreadConstraints:
        {{- range . }}
        - {{ set (deepCopy .) "labelSelector" (.labelSelector | default $servers) | toJson }}
        {{- end }}
      {{- end }}
      terminationGracePeriodSeconds: {{ add $routingSeconds .Values.drainSeconds $exitSeconds }}
      {{- if or .Values.initContainers .Values.nodes.count }}
      initContainers:
        {{- range .Values.initContainers }}
        {{- /* One without a securityContext would keep the whole pod out of a restricted namespace. */}}
        - {{ hasKey . "securityContext" | ternary . (merge (include "fitserve.restricted" $ | fromYaml) .) | toJson }}
        {{- end }}
        {{- if .Values.nodes.count }}
        - name: wait-for-nodes
          {{- include "fitserve.container" (list . .Values.gpu.enabled) | nindent 10 }}
          {{- include "fitserve.scriptResources" . | nindent 10 }}
          command:
            - python
            - -c
            - |
              {{- .Files.Get "files/wait_for_nodes.py" | trim | nindent 14 }}
          args: [{{ include "fitserve.nodeEndpoints" . | quote }}, {{ int .Values.nodes.waitSeconds | quote }}]
        {{- end }}
      {{- end }}
      containers:
        - name: fitserve
          {{- include "fitserve.container" (list . .Values.gpu.enabled) | nindent 10 }}
          {{- include "fitserve.resources" (list . .Values $gpus) | nindent 10 }}
          args:
            - serve
            - --config=/etc/fitserve/fitserve.toml
            - {{ printf "--host=%s" .Values.listen.host | quote }}
            - --port={{ int .Values.listen.port }}
            - --drain-seconds={{ int .Values.drainSeconds }}
            - --termination-log=/dev/termination-log
            {{- if .Values.tls.secret }}
            - --ssl-cert-file=/etc/tls/tls.crt
            - --ssl-key-file=/etc/tls/tls.key
            {{- end }}
          terminationMessagePath: /dev/termination-log
          env:
            - name: FITSERVE_STATE_DIR
              value: /var/lib/fitserve/state
            - name: HF_HOME
              value: /var/lib/fitserve/huggingface
            {{- if .Values.apiKey.secret }}
            {{- include "fitserve.keyVariables" .Values.apiKey | nindent 12 }}
            {{- end }}
            {{- if .Values.adminKey.secret }}
            {{- include "fitserve.secretVariable" (list "FITSERVE_ADMIN_KEY" .Values.adminKey) | nindent 12 }}
            {{- end }}
            {{- if .Values.hubToken.secret }}
            {{- include "fitserve.secretVariable" (list "HF_TOKEN" .Values.hubToken) | nindent 12 }}
            {{- end }}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
            {{- if .Values.tracing.endpoint }}
            {{- include "fitserve.tracingVariables" . | trim | nindent 12 }}
            {{- end }}
          {{- with .Values.envFrom }}
          envFrom:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            - name: http
              containerPort: {{ int .Values.listen.port }}
          startupProbe:
            httpGet: {path: {{ .Values.startupNeedsEveryModel | ternary "/readyz?models=all" "/readyz" | quote }}, port: http, scheme: {{ $scheme }}}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: {{ div (add .Values.startupSeconds 4) 5 }}
          # Both stay 200 through a refit, while requests wait for the model.
          livenessProbe:
            httpGet: {path: /health, port: http, scheme: {{ $scheme }}}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 3
          lifecycle:
            # SIGTERM refuses new requests at once, and the Service needs a moment to stop sending them.
            preStop:
              exec:
                command: [sleep, {{ quote $routingSeconds }}]
          volumeMounts:
            - {name: config, mountPath: /etc/fitserve, readOnly: true}
            - {name: data, mountPath: /var/lib/fitserve}
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.tls.secret }}
            - {name: tls, mountPath: /etc/tls, readOnly: true}
            {{- end }}
            {{- if .Values.model.claim }}
            - {name: models, mountPath: /models, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: config
          configMap:
            name: {{ include "fitserve.name" . }}
        {{- if $isDeployment }}
        - name: data
          {{- if .Values.persistence.enabled }}
          persistentVolumeClaim:
            claimName: {{ .Values.persistence.existingClaim | default (include "fitserve.name" .) | quote }}
          {{- else }}
          emptyDir: {}
          {{- end }}
        {{- end }}
        - name: tmp
          emptyDir: {}
        {{- with .Values.tls.secret }}
        - name: tls
          secret:
            secretName: {{ quote . }}
        {{- end }}
        {{- with .Values.model.claim }}
        - name: models
          persistentVolumeClaim:
            claimName: {{ quote . }}
            readOnly: true
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
