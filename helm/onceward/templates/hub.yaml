{{- if .Values.hub.enabled }}
{{- $hub := list . "hub" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "onceward.fullname" . }}-hub
  labels: {{- include "onceward.labels" . | nindent 4 }}
spec:
  replicas: {{ int .Values.hub.replicas }}
  selector:
    matchLabels: {{- include "onceward.selector" $hub | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "onceward.selector" $hub | fromYaml) .Values.pod.labels | toYaml | nindent 8 }}
      annotations: {{ toJson .Values.pod.annotations }}
    spec:
      {{- include "onceward.placement" . | nindent 6 }}
      terminationGracePeriodSeconds: {{ add (include "onceward.shutdownSeconds" . | int) 5 }}
      containers:
        - {{ include "onceward.container" $hub | indent 10 | trim }}
      volumes: {{- include "onceward.containerVolumes" $hub | nindent 8 }}
{{- end }}
