{{- if .Values.keyring }}
# Onceward reads a change of this without a restart.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "onceward.fullname" . }}-keyring
  labels: {{- include "onceward.labels" . | nindent 4 }}
data:
  keyring.yaml: {{ dict "keys" .Values.keyring | toJson | toJson }}
{{- end }}
