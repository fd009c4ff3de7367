# Onceward on Kafka and Redis, with the example refund handler and a provider that loses every reply.
# For a laptop only: the tokens below are public. docs/deployment.md has the commands.
# `docker compose up --detach kafka redis` starts only the servers, for a sidecar on the host.
name: onceward

services:
  kafka:
    image: apache/kafka:4.1.0
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,HOST://:9094,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: PLAINTEXT:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    ports: ["127.0.0.1:9092:9094"]
    volumes: ["kafka:/var/lib/kafka/data"]

  redis:
    image: redis:8
    command: [redis-server, --appendonly, "yes", --appendfsync, always, --maxmemory-policy, noeviction]
    ports: ["127.0.0.1:6379:6379"]
    volumes: ["redis:/data"]

  onceward:
    build: .
    command: [run]
    depends_on: [kafka, redis]
    environment:
      ONCEWARD_NAMESPACE: shop
      ONCEWARD_KAFKA: kafka:9092
      ONCEWARD_REDIS: redis://redis:6379
      ONCEWARD_DURABILITY: fsync
      ONCEWARD_START_TIMEOUT: 0 # Wait for the servers.
      ONCEWARD_HTTP: 0.0.0.0:8473
      ONCEWARD_HANDLERS: /examples/agents/refunds.py
      ONCEWARD_PLUGINS: '{"payments": {"url": "http://127.0.0.1:8080"}}'
      ONCEWARD_CREDENTIALS: >-
        {"agent": {"role": "agent", "token": "example-agent-token"},
         "you": {"role": "operator", "token": "example-operator-token"}}
    ports: ["127.0.0.1:8473:8473"]
    volumes: ["./examples:/examples:ro"]
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    stop_grace_period: 30s

  provider:
    build: .
    entrypoint: [python, /examples/compose/provider.py, "8080"]
    environment:
      PYTHONPATH: /examples/agents
    network_mode: service:onceward
    volumes: ["./examples:/examples:ro"]
    read_only: true
    cap_drop: [ALL]
    init: true

volumes:
  kafka:
  redis:
