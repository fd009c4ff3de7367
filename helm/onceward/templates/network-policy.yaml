{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "onceward.fullname" . }}
  labels: {{- include "onceward.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "onceward.fleetLabel" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- /* A rule with no peers would admit everyone. */}}
    {{- with .Values.networkPolicy.from }}
    - from: {{ toJson . }}
      ports: [{port: {{ int $.Values.sidecar.port }}}]
    {{- end }}
    {{- range .Values.agent.ports }}
    - ports: [{port: {{ int .containerPort }}, protocol: {{ default "TCP" .protocol }}}]
    {{- end }}
{{- end }}
