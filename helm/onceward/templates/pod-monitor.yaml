{{- if .Values.monitoring.podMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "onceward.fullname" . }}
  labels: {{- merge (include "onceward.labels" . | fromYaml) .Values.monitoring.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "onceward.fleetLabel" . | nindent 6 }}
  podMetricsEndpoints:
    - {port: onceward, path: /metrics}
{{- end }}
