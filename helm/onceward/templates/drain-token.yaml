{{- if .Values.sidecar.native }}
# Kept only so that the next upgrade finds the same token, and does not roll the pods for it.
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "onceward.fullname" . }}-drain
  labels: {{- include "onceward.labels" . | nindent 4 }}
data:
  token: {{ include "onceward.drainToken" . | b64enc }}
{{- end }}
