{{/* The parts of a pod that agents, the hub and the check share. They take (list $ COMPONENT). */}}

{{- define "onceward.container" -}}
{{- $ := first . -}}
{{- $component := last . -}}
name: onceward
image: {{ include "onceward.image" $ | quote }}
imagePullPolicy: {{ $.Values.image.pullPolicy }}
command: [onceward, {{ ternary "check" "run" (eq $component "check") }}]
env:
  {{- include "onceward.env" . | trim | nindent 2 }}
  {{- with $.Values.sidecar.env }}{{ toYaml . | nindent 2 }}{{ end }}
volumeMounts:
  - {name: onceward-files, mountPath: /etc/onceward, readOnly: true}
  - {name: onceward-tmp, mountPath: /tmp}
resources: {{- toYaml (ternary $.Values.hub $.Values.sidecar (eq $component "hub")).resources | nindent 2 }}
securityContext:
  {{- include "onceward.restricted" 10001 | nindent 2 }}
  readOnlyRootFilesystem: true
{{- if ne $component "check" }}
ports:
  - {name: onceward, containerPort: {{ int $.Values.sidecar.port }}}
{{- /* /healthz needs no server, so an outage neither blocks the agent's start nor restarts this. */}}
startupProbe:
  httpGet: {path: /healthz, port: onceward}
  periodSeconds: 1
  failureThreshold: 120
livenessProbe:
  httpGet: {path: /healthz, port: onceward}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
{{- if or (eq $component "hub") $.Values.sidecar.readiness }}
readinessProbe:
  httpGet: {path: /readyz, port: onceward}
  periodSeconds: 10
  timeoutSeconds: 5
{{- end }}
{{- end }}
{{- end -}}

{{/* Takes a user id. */}}
{{- define "onceward.restricted" -}}
runAsNonRoot: true
runAsUser: {{ int . }}
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end -}}

{{- define "onceward.containerVolumes" -}}
{{- $ := first . -}}
- name: onceward-tmp
  emptyDir: {sizeLimit: 256Mi}
- name: onceward-files
  projected:
    defaultMode: 292 # 0444. Only Onceward's container mounts it.
    sources:
      {{- range $path, $secret := include "onceward.secretFiles" . | fromJson }}
      - secret:
          name: {{ $secret.name | quote }}
          items: [{key: {{ $secret.key | quote }}, path: {{ $path | quote }}}]
      {{- end }}
      {{- if and $.Values.keyring (ne (last .) "check") }}
      - configMap: {name: {{ include "onceward.fullname" $ }}-keyring}
      {{- end }}
{{- end -}}

{{/* Takes $. */}}
{{- define "onceward.placement" -}}
enableServiceLinks: false
automountServiceAccountToken: {{ .Values.pod.automountServiceAccountToken }}
{{- $pod := pick .Values.pod "serviceAccountName" "nodeSelector" "tolerations" "affinity" }}
{{- range $name, $value := set $pod "imagePullSecrets" .Values.imagePullSecrets }}
{{- if $value }}
{{ $name }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end -}}
