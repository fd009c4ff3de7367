image: registry.example/support-agent:1

onceward:
  namespace: support
  image: {repository: registry.example/support-onceward}
  agent:
    enabled: false # This chart has its own Deployment.
    token: {name: support-agent, key: token}
  kafka: {brokers: ["kafka:9092"]}
  redis:
    url: redis://redis:6379
    password: {name: support-redis, key: password}
  durability: journal
