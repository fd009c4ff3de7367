{{- if .Values.disruptionBudget.enabled }}
{{- range $component := compact (list "agent" (ternary "hub" "" .Values.hub.enabled)) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "onceward.fullname" $ }}-{{ $component }}
  labels: {{- include "onceward.labels" $ | nindent 4 }}
spec:
  maxUnavailable: {{ toJson $.Values.disruptionBudget.maxUnavailable }}
  selector:
    matchLabels: {{- include "onceward.selector" (list $ $component) | nindent 6 }}
{{- end }}
{{- end }}
