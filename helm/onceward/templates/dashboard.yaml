{{- if .Values.monitoring.dashboard }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "onceward.fullname" . }}-dashboard
  labels:
    {{- merge (include "onceward.labels" . | fromYaml) .Values.monitoring.labels (dict "grafana_dashboard" "1") | toYaml | nindent 4 }}
data:
  onceward.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
