{{- define "onceward.fullname" -}}
{{- $name := ternary .Release.Name (printf "%s-onceward" .Release.Name) (contains "onceward" .Release.Name) -}}
{{- default $name .Values.fullnameOverride | trunc 53 | trimSuffix "-" -}}
{{- end -}}

{{- define "onceward.labels" -}}
app.kubernetes.io/name: onceward
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{/* On every pod that serves Onceward's port, so that monitors and policies find it. */}}
{{- define "onceward.fleetLabel" -}}
onceward/fleet: {{ include "onceward.fullname" . | quote }}
{{- end -}}

{{/* Takes (list $ COMPONENT). */}}
{{- define "onceward.selector" -}}
{{ include "onceward.fleetLabel" (first .) }}
onceward/component: {{ last . }}
{{- end -}}

{{- define "onceward.image" -}}
{{- with .Values.image -}}
{{ .repository }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ default $.Chart.AppVersion .tag }}{{ end }}
{{- end -}}
{{- end -}}
