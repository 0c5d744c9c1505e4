{{- if .Values.nodes.count }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ include "fitserve.name" . }}-node
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "fitserve.labels" (list . "node") | nindent 4 }}
{{- $gpus := int .Values.nodes.gpus }}
spec:
  replicas: {{ int .Values.nodes.count }}
  serviceName: {{ include "fitserve.name" . }}-node
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "fitserve.selector" (list . "node") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "fitserve.labels" (list . "node") | nindent 8 }}
    spec:
      {{- include "fitserve.pod" . | nindent 6 }}
      {{- include "fitserve.account" (list . false) | nindent 6 }}
      {{- include "fitserve.placement" (list . .Values.nodes $gpus) | nindent 6 }}
      containers:
        - name: node
          {{- include "fitserve.container" (list . (gt $gpus 0)) | nindent 10 }}
          {{- include "fitserve.resources" (list . .Values.nodes $gpus) | nindent 10 }}
          args:
            - node
            - {{ printf "--host=%s" .Values.listen.host | quote }}
            - --port={{ int .Values.nodes.port }}
            {{- range .Values.nodes.args }}
            - {{ quote . }}
            {{- end }}
          ports:
            - name: rpc
              containerPort: {{ int .Values.nodes.port }}
          readinessProbe:
            tcpSocket: {port: rpc}
            periodSeconds: 5
          livenessProbe:
            tcpSocket: {port: rpc}
            periodSeconds: 10
            failureThreshold: 6
          volumeMounts:
            - {name: data, mountPath: /var/lib/fitserve}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: data, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "fitserve.name" . }}-node
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "fitserve.labels" (list . "node") | nindent 4 }}
spec:
  clusterIP: None
  selector:
    {{- include "fitserve.selector" (list . "node") | nindent 4 }}
  ports:
    - name: rpc
      port: {{ int .Values.nodes.port }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "fitserve.name" . }}-node
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "fitserve.labels" (list . "node") | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "fitserve.selector" (list . "node") | nindent 6 }}
  # With no egress rule, a node can open no connection.
  policyTypes: [Ingress, Egress]
  ingress:
    - ports:
        - port: rpc
      from:
        - podSelector:
            matchLabels:
              {{- include "fitserve.selector" (list . "server") | nindent 14 }}
{{- end }}
