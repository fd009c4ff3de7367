# The least that a release needs, and an operator who can sign in to the console.
namespace: shop
image: {repository: registry.example/shop-onceward, tag: "1"}
agent:
  image: registry.example/shop-agent:1
  token: {name: shop-tokens, key: agent}
kafka: {brokers: ["kafka:9092"]}
redis:
  url: redis://redis:6379
  password: {name: shop-redis, key: password}
durability: journal
credentials:
  on-call: {role: operator, token: {name: shop-tokens, key: on-call}}
