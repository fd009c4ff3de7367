{{/*
The templates for adding the sidecar to a pod. In a chart that depends on this one, give each
`.Subcharts.onceward`. examples/helm-existing-chart shows them all.
*/}}

{{/* An item of initContainers, or of containers if sidecar.native is false. */}}
{{- define "onceward.sidecar" -}}
- {{ include "onceward.container" (list . "agent") | indent 2 | trim }}
  {{- if .Values.sidecar.native }}
  restartPolicy: Always
  {{- /* The hook runs as soon as the pod is deleted, and SIGTERM comes once the agent has exited. */}}
  lifecycle: {preStop: {exec: {command: [sh, -c, kill -USR1 1]}}}
  {{- else }}
  {{- /* A plain container would get SIGTERM together with the agent. */}}
  lifecycle: {preStop: {exec: {command: [sleep, "{{ int .Values.agent.shutdownSeconds }}"]}}}
  {{- end }}
{{- end -}}

{{- define "onceward.volumes" -}}
{{ include "onceward.containerVolumes" (list . "agent") }}
{{- end -}}

{{- define "onceward.podLabels" -}}
{{ include "onceward.selector" (list . "agent") }}
{{- end -}}

{{- define "onceward.gracePeriod" -}}
{{ add (include "onceward.shutdownSeconds" . | int) (int .Values.agent.shutdownSeconds) 10 }}
{{- end -}}

{{/* Items of the agent container's env. Onceward's client reads both. */}}
{{- define "onceward.agentEnv" -}}
- name: ONCEWARD_URL
  value: http://127.0.0.1:{{ int .Values.sidecar.port }}
- name: ONCEWARD_TOKEN
  valueFrom:
    secretKeyRef: {{ toJson .Values.agent.token }}
{{- end -}}
