{{/*
The templates for adding the sidecar to a pod. In a chart that depends on this one, give each
`.Subcharts.onceward`. examples/helm-existing-chart shows them all.
*/}}

{{/* An item of initContainers, or of containers if sidecar.native is false. */}}
{{- define "onceward.sidecar" -}}
- {{ include "onceward.container" (list . "agent") | indent 2 | trim }}
  {{- if .Values.sidecar.native }}
  restartPolicy: Always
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

{{/* The agent container's lifecycle. A native sidecar gets SIGTERM only after the agent has exited. */}}
{{- define "onceward.agentLifecycle" -}}
{{- if .Values.sidecar.native -}}
preStop:
  httpGet:
    path: /v1/drain
    port: {{ int .Values.sidecar.port }}
    httpHeaders:
      - {name: Authorization, value: "Bearer {{ include "onceward.drainToken" . }}"}
{{- else -}}
{}
{{- end -}}
{{- end -}}
