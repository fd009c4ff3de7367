{{- if .Values.check.enabled }}
{{- $check := list . "check" }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "onceward.fullname" . }}-check
  labels: {{- include "onceward.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 0
  activeDeadlineSeconds: 240
  ttlSecondsAfterFinished: 86400
  template:
    metadata:
      labels: {{- merge (dict "onceward/component" "check") .Values.pod.labels | toYaml | nindent 8 }}
      annotations: {{ toJson .Values.pod.annotations }}
    spec:
      {{- include "onceward.placement" . | nindent 6 }}
      restartPolicy: Never
      containers:
        - {{ include "onceward.container" $check | indent 10 | trim }}
      volumes: {{- include "onceward.containerVolumes" $check | nindent 8 }}
{{- end }}
