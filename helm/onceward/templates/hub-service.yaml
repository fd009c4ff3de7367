{{- if .Values.hub.enabled }}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "onceward.fullname" . }}-hub
  labels: {{- include "onceward.labels" . | nindent 4 }}
spec:
  selector: {{- include "onceward.selector" (list . "hub") | nindent 4 }}
  ports:
    - {name: http, port: {{ int .Values.sidecar.port }}, targetPort: onceward}
{{- end }}
