{{- $isOnePods := eq (include "fitserve.kind" .) "Deployment" }}
{{- if and .Values.persistence.enabled $isOnePods (not .Values.persistence.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "fitserve.name" . }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "fitserve.labels" (list . "server") | nindent 4 }}
  annotations:
    # Helm would otherwise delete the downloads when a second replica is added.
    helm.sh/resource-policy: keep
spec:
  {{- include "fitserve.claimSpec" . | nindent 2 }}
{{- end }}
