def secret(name, key="key"):
    return {"name": name, "key": key}


EVERYTHING = {
    "imagePullSecrets": [{"name": "pull"}],
    "agent": {
        "command": ["agent"],
        "env": [{"name": "MODEL_KEY", "valueFrom": {"secretKeyRef": secret("model")}}],
        "ports": [{"containerPort": 8080}],
        "previousTokenKey": "agent-before",
        "types": ["shop.*"],
    },
    "kafka": {
        "tls": {"enabled": True, **{it: secret("kafka", it) for it in ("ca", "cert", "key")}},
        "sasl": {"mechanism": "SCRAM-SHA-512", "username": "shop", "password": secret("sasl")},
    },
    "redis": {
        "url": "rediss+sentinel://a:26379,b:26379/shop",
        "password": secret("redis"),
        "sentinelPassword": secret("redis", "sentinel"),
        "tls": {it: secret("redis", it + ".pem") for it in ("ca", "cert", "key")},
    },
    "plugins": {"psp": {"token": {"file": "/etc/onceward/secrets/psp"}}},
    "secrets": {"psp": secret("psp"), "chat": secret("chat")},
    "lanes": ["eu"],
    "limits": {"psp": {"rate": 50}},
    "keyring": [{"name": "desk", "roles": ["approver"], "public_key": "A" * 43 + "="}],
    "receiptKey": secret("receipts"),
    "dataKey": secret("data-key"),
    "settings": {
        "retention": 31536000,
        "max_backlog": 2000000,
        "relay_history": True,
        "notify": {"chat": {"url": {"file": "/etc/onceward/secrets/chat"}, "when": ["alarm"]}},
    },
    "hub": {"enabled": True},
    "pod": {"labels": {"team": "shop"}, "nodeSelector": {"pool": "agents"}},
    "disruptionBudget": {"enabled": True},
    "networkPolicy": {"enabled": True, "from": [{"podSelector": {}}]},
    "monitoring": {"dashboard": True},
}
