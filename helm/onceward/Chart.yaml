apiVersion: v2
name: onceward
description: Runs an AI agent with Onceward beside it, so that each action has one effect and one receipt.
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.25.0-0"
keywords: [idempotency, agents, sidecar, kafka, redis]
