{{- /* What the schema cannot say. Every problem is named at once. */ -}}
{{- $values := .Values -}}
{{- $kafka := $values.kafka -}}
{{- $sasl := $kafka.sasl -}}
{{- $url := $values.redis.url -}}
{{- $roles := include "onceward.roles" . | splitList "," -}}
{{- $byPassword := and $sasl.mechanism (ne $sasl.mechanism "OAUTHBEARER") -}}
{{- $needsPassword := not (or $values.redis.tls.cert $values.acceptOpenRedis) -}}
{{- $checks := list
  (list (not $values.namespace) "namespace is required")
  (list (not $values.image.repository) "image.repository is required: build the project's Dockerfile, with your plugins")
  (list (and $values.agent.enabled (not $values.agent.image)) "agent.image is required while agent.enabled is true")
  (list (not $values.agent.token) "agent.token is required: {name: SECRET, key: KEY}")
  (list (not $kafka.brokers) "kafka.brokers is required")
  (list (not $url) "redis.url is required")
  (list (not $values.durability) "durability is required: journal for any Redis, or fsync for one Redis with an append-only file")
  (list (regexMatch "://.*:.*@|[?&]\\w*password=" $url) "redis.url holds a password; put it in a Secret and set redis.password")
  (list (and $needsPassword (not $values.redis.password)) "redis.password is required, or the agent could write to the store, since it shares the pod's network; set it or redis.tls.cert, or set acceptOpenRedis")
  (list (and $needsPassword (contains "+sentinel" $url) (not $values.redis.sentinelPassword)) "redis.sentinelPassword is required, or the agent could point the Sentinels at a store of its own; set it or redis.tls.cert, or set acceptOpenRedis")
  (list (and (eq $values.durability "fsync") (regexMatch "^rediss?\\+" $url)) "durability is fsync, but redis.url is Sentinel or Cluster, where a failover loses writes; set durability to journal")
  (list (and (eq $values.durability "none") (not $values.acceptDuplicates)) "durability is none, so a lost write can repeat an effect; choose journal or fsync, or set acceptDuplicates")
  (list (and (or $values.redis.tls.ca $values.redis.tls.cert) (not (hasPrefix "rediss" $url))) "redis.tls is set, but redis.url does not start with rediss")
  (list (and $values.redis.tls.key (not $values.redis.tls.cert)) "redis.tls.key needs redis.tls.cert")
  (list (and (or $kafka.tls.ca $kafka.tls.cert) (not $kafka.tls.enabled)) "kafka.tls.ca or kafka.tls.cert is set, but kafka.tls.enabled is false")
  (list (and $kafka.tls.key (not $kafka.tls.cert)) "kafka.tls.key needs kafka.tls.cert")
  (list (and (has $sasl.mechanism (list "PLAIN" "OAUTHBEARER")) (not (or $kafka.tls.enabled $values.settings.kafka_insecure))) "kafka.sasl.mechanism would send its credential in the clear; set kafka.tls.enabled, or settings.kafka_insecure inside a service mesh")
  (list (and $byPassword (not (and $sasl.username $sasl.password))) "kafka.sasl.mechanism needs kafka.sasl.username and kafka.sasl.password")
  (list (and (not $byPassword) (or $sasl.username $sasl.password)) "kafka.sasl.username and kafka.sasl.password need kafka.sasl.mechanism to be PLAIN or SCRAM")
  (list (ne (eq $sasl.mechanism "OAUTHBEARER") (not (empty $sasl.tokenHook))) "kafka.sasl.tokenHook and a kafka.sasl.mechanism of OAUTHBEARER go together")
  (list (not (has "worker" $roles)) "sidecar.roles lacks worker, so nothing would run an action")
  (list (and (not $values.hub.enabled) (not (and (has "consumer" $roles) (has "relay" $roles)))) "sidecar.roles lacks consumer or relay, and hub.enabled is false, so nothing would do that")
  (list (and $values.sidecar.native (semverCompare "<1.29.0-0" .Capabilities.KubeVersion.Version)) "sidecar.native needs Kubernetes 1.29; set it to false")
  (list (and $values.monitoring.podMonitor $values.networkPolicy.enabled (not $values.networkPolicy.from)) "monitoring.podMonitor is set, but networkPolicy.from admits nobody; list Prometheus there")
  (list (hasKey $values.credentials "agent") "credentials cannot be named agent; the agent's is agent.token")
-}}
{{- $problems := list -}}
{{- range $checks }}{{ if first . }}{{ $problems = append $problems (last .) }}{{ end }}{{ end -}}

{{- range $values.agent.ports -}}
  {{- if eq (int .containerPort) (int $values.sidecar.port) -}}
    {{- $problems = append $problems "agent.ports has sidecar.port; change one" -}}
  {{- end -}}
{{- end -}}

{{- range regexFindAll "\"timeout\":[0-9.]+" (toJson $values.plugins) -1 -}}
  {{- $seconds := trimPrefix "\"timeout\":" . -}}
  {{- if gt (float64 $seconds) (float64 $values.longestSendSeconds) -}}
    {{- $problems = append $problems (printf "plugins has a timeout of %s, which a shutdown would cut short; raise longestSendSeconds" $seconds) -}}
  {{- end -}}
{{- end -}}

{{- $owners := dict -}}
{{- range $name, $it := include "onceward.credentials" (list . "check") | fromJson -}}
  {{- $token := toJson $it.token -}}
  {{- with get $owners $token -}}
    {{- $problems = append $problems (printf "the credentials %s and %s share a token; give each its own" . $name) -}}
  {{- end -}}
  {{- $_ := set $owners $token $name -}}
{{- end -}}

{{- /* The agent is given its own token, and none of the secrets that Onceward holds (R14). */ -}}
{{- $files := include "onceward.secretFiles" (list . "check") | fromJson -}}
{{- range $variable := $values.sidecar.env -}}
  {{- if hasPrefix "ONCEWARD_" .name -}}
    {{- $problems = append $problems (printf "sidecar.env cannot set %s; use the chart's value for it, or settings" .name) -}}
  {{- end -}}
  {{- with dig "valueFrom" "secretKeyRef" dict . }}{{ $_ := set $files (print "sidecar.env " $variable.name) . }}{{ end -}}
{{- end -}}
{{- range $path, $secret := omit $files "tokens/agent" "previous-tokens/agent" "settings/kafka_tls_ca" "settings/redis_tls_ca" -}}
  {{- $given := dict "agent.token" $values.agent.token -}}
  {{- range $values.agent.env -}}
    {{- $_ := set $given (print "agent.env " .name) (dig "valueFrom" "secretKeyRef" dict .) -}}
  {{- end -}}
  {{- range $volume := $values.agent.volumes -}}
    {{- $names := list (dig "secret" "secretName" "" $volume) -}}
    {{- range dig "projected" "sources" list $volume }}{{ $names = append $names (dig "secret" "name" "" .) }}{{ end -}}
    {{- if has $secret.name $names }}{{ $_ := set $given (print "agent.volumes " $volume.name) $secret }}{{ end -}}
  {{- end -}}
  {{- range $where, $it := $given -}}
    {{- /* Kafka's identity may be shared, which is why control events are signed. */ -}}
    {{- if and (eq (get $it "name") $secret.name) (eq (get $it "key") $secret.key) (not (hasPrefix "settings/kafka_" $path)) -}}
      {{- $problems = append $problems (printf "%s would give the agent the key %s of the Secret %s, which is Onceward's %s" $where $secret.key $secret.name $path) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- range $values.agent.volumeMounts -}}
  {{- if hasPrefix "onceward-" .name -}}
    {{- $problems = append $problems (printf "agent.volumeMounts cannot mount %s" .name) -}}
  {{- end -}}
{{- end -}}

{{- range $where, $section := dict "plugins" $values.plugins "settings.notify" $values.settings.notify -}}
  {{- range regexFindAll "/etc/onceward/secrets/[^\"]+" (toJson $section) -1 -}}
    {{- if not (hasKey $values.secrets (base .)) -}}
      {{- $problems = append $problems (printf "%s refers to %s, but secrets has no %s" $where . (base .)) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}

{{- range $name, $it := $values.settings.notify -}}
  {{- /* A chat has no secret but its URL. */ -}}
  {{- $held := $it.secret | default $it.url -}}
  {{- range ternary $held (list $held) (kindIs "slice" $held) -}}
    {{- if kindIs "string" . -}}
      {{- $problems = append $problems (printf "settings.notify.%s.%s would be in the ConfigMap; put it in secrets and write {file: /etc/onceward/secrets/NAME}" $name (ternary "url" "secret" (empty $it.secret))) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}

{{- if $problems }}{{ fail (printf "\n- %s" (join "\n- " $problems)) }}{{ end -}}
