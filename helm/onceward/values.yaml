# A value that names a Secret is {name: SECRET, key: KEY}. The chart holds no credential of yours.

# Required. It is part of every action's identity and of the topics' names, so never change it.
namespace: ""

# Onceward's image, built from the project's Dockerfile with your plugins in it.
image:
  repository: "" # Required.
  tag: "" # Default: the chart's appVersion.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

agent:
  # Set to false to add the sidecar to a chart of your own, with the named templates.
  enabled: true
  image: "" # Required if enabled.
  replicas: 1
  command: []
  args: []
  env: []
  ports: []
  resources: {}
  volumes: []
  volumeMounts: []
  runAsUser: 1000
  readOnlyRootFilesystem: true
  # Required. The agent's token: the one secret that its container is given, as ONCEWARD_TOKEN.
  token: {}
  # Another key of that Secret, accepted too while the token is rotated.
  previousTokenKey: ""
  # The only types that the agent may propose. A final * stands for any ending. Default: all.
  types: []
  # The only scopes that the agent may use. A * stands for any text. Default: all.
  scopes: []
  # How long the agent needs to exit after SIGTERM. The sidecar runs its actions for that long,
  # and it is added to the pod's grace period.
  shutdownSeconds: 20

kafka:
  brokers: [] # Required: HOST:PORT.
  tls:
    enabled: false
    ca: {}
    cert: {} # With key, for mutual TLS.
    key: {}
  sasl:
    mechanism: "" # PLAIN, SCRAM-SHA-256, SCRAM-SHA-512 or OAUTHBEARER.
    username: ""
    password: {}
    tokenHook: "" # MODULE:FUNCTION, for OAUTHBEARER.

redis:
  # Required, and without a password: redis://, redis+sentinel:// or redis+cluster://; rediss for TLS.
  url: ""
  # Required, unless tls.cert is set. With Sentinel, so is sentinelPassword.
  password: {}
  sentinelPassword: {}
  tls:
    ca: {}
    cert: {}
    key: {}
# For development: allow a Redis without a credential. The agent can then approve its own actions.
acceptOpenRedis: false

# Required. fsync: one Redis with an append-only file. journal: any Redis, backed by a Kafka topic.
# none: for development, and only with acceptDuplicates.
durability: ""
acceptDuplicates: false

# Modules with handlers, beside those that installed packages register.
handlers: []
# The configuration of plugins and resources, by name.
plugins: {}
# Providers' credentials. `psp: {name: psp, key: token}` is the file /etc/onceward/secrets/psp, in
# Onceward's containers only. Refer to it in `plugins` as {file: /etc/onceward/secrets/psp}.
secrets: {}
# Values of handlers' lane fields that these pods serve.
lanes: []
# Fleet-wide limits by provider, such as `psp: {rate: 50, concurrency: 20}`.
limits: {}
# The longest `timeout` of any effect. The grace period is worked out from it.
longestSendSeconds: 60

# Who else may call the API or sign in to the console, by name:
#   on-call: {role: operator, token: {name: operators, key: on-call}}
# Each can have `types` and `scopes`, as the agent does. With a hub, only the hub knows these.
credentials: {}
# Public keys that may sign control events, as `onceward keygen` prints them.
keyring: []
# A key from `onceward keygen --role receipts`, to sign what is published.
receiptKey: {}
# A key of 64 hex digits, to encrypt Redis and the journal. See docs/encryption.md.
dataKey: {}

# Any other setting, by its name in a configuration file: concurrency, retention, notify and so on.
settings: {}

sidecar:
  # Starts before the agent and stops after it. It needs Kubernetes 1.29; false makes it a plain container.
  native: true
  # Default: all of consumer, worker and relay; with a hub, only worker.
  roles: []
  port: 8473
  # More variables, for the hub and the check too: a proxy, or a plugin's {env: NAME}.
  env: []
  # Its readiness counts toward the pod's. Set to false if the agent should get traffic while
  # Kafka or Redis is down.
  readiness: true
  # See docs/deployment.md for the measurements behind these.
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 384Mi}

# A small Deployment that consumes, relays and serves the console, so that agent pods only work.
hub:
  enabled: false
  replicas: 2
  resources:
    requests: {cpu: 250m, memory: 128Mi}
    limits: {memory: 384Mi}

# Run `onceward check` with the new image and settings before an upgrade, and stop it on failure.
check:
  enabled: true

# Run `onceward migrate` before an upgrade that changes durability or redis.url. It stops the old
# pods from sending. fromRedis is the old URL, if that changes; the credentials serve for both.
migrate:
  enabled: false
  fromRedis: ""

pod:
  serviceAccountName: ""
  automountServiceAccountToken: false
  labels: {}
  annotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

disruptionBudget:
  enabled: false
  maxUnavailable: 1

networkPolicy:
  # Only these peers reach Onceward's port. `agent.ports` stay open, and other ingress is denied.
  enabled: false
  from: []

monitoring:
  podMonitor: false
  prometheusRule: false
  dashboard: false # A ConfigMap with the label grafana_dashboard.
  labels: {}

fullnameOverride: ""
