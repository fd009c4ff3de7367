"""Writes onceward/values.schema.json. The free settings come from the program's own model."""

import json
from pathlib import Path
from typing import Any

from onceward.settings.model import Settings
from onceward.transport.signing import ROLES

Schema = dict[str, Any]

PATH = Path(__file__).with_name("onceward") / "values.schema.json"

SET_BY_THE_CHART = {
    *("namespace", "durability", "handlers", "plugins", "lanes", "limits", "roles", "keyring"),
    *("kafka", "kafka_tls", "kafka_tls_ca", "kafka_tls_cert"),
    *("kafka_tls_key", "kafka_sasl", "kafka_username", "kafka_password_file", "kafka_token_hook"),
    *("redis", "redis_password_file", "redis_sentinel_password_file", "redis_tls_ca"),
    *("redis_tls_cert", "redis_tls_key", "http", "credentials", "receipt_key", "data_key_file"),
    *("start_timeout", "drain_delay", "shutdown_timeout"),
}
UNFIT_FOR_A_FLEET = {"embedded", "data_dir", "config", "name", "kafka_instance_id"}

BOOLEAN: Schema = {"type": "boolean"}
FREE: Schema = {"type": "object"}
"""A part of a Kubernetes object, which the API server checks."""


def text(pattern: str = "") -> Schema:
    return {"type": "string", **({"pattern": f"^({pattern})$"} if pattern else {})}


def whole(minimum: int, maximum: int = 10**6) -> Schema:
    return {"type": "integer", "minimum": minimum, "maximum": maximum}


def listed(item: Schema) -> Schema:
    return {"type": "array", "items": item}


def one_of(*choices: str) -> Schema:
    return {"enum": list(choices)}


def closed(*required: str, **properties: Schema) -> Schema:
    schema = {"type": "object", "additionalProperties": False, "properties": properties}
    return schema | ({"required": list(required)} if required else {})


def named(value: Schema) -> Schema:
    names = text("[A-Za-z0-9][A-Za-z0-9_.@-]{0,99}")
    return {"type": "object", "propertyNames": names, "additionalProperties": value}


def build() -> Schema:
    model = Settings.model_json_schema()
    settings = {
        name: {key: it for key, it in field.items() if key not in ("title", "default", "format")}
        for name, field in model["properties"].items()
        if name not in SET_BY_THE_CHART | UNFIT_FOR_A_FLEET
    }
    settings["kafka_intake"]["additionalProperties"] = model["$defs"]["IntakeTopic"]
    held = {"anyOf": [text(r"\S+"), closed("file", file=text()), closed("env", env=text())]}
    receiver = model["$defs"]["NotifySettings"]
    receiver["properties"] |= {"url": held, "secret": {"anyOf": [held, listed(held)]}}
    settings["notify"]["patternProperties"] = dict.fromkeys(
        settings["notify"]["patternProperties"], receiver
    )
    key = "[-._A-Za-z0-9]+"
    secret = {"$ref": "#/definitions/secret"}
    needed_secret = {"allOf": [secret, {"minProperties": 2}]}
    types = listed(text(r"[A-Za-z0-9][A-Za-z0-9_.:-]*\*?"))
    scopes = listed({"anyOf": [text(r".*\S.*"), listed(text(r".*\S.*")) | {"minItems": 1}]})
    labels = {"type": "object", "additionalProperties": text()}
    variables = listed(closed("name", name=text(), value=text(), valueFrom=FREE))
    volumes = listed(FREE | {"required": ["name"]})
    tls = {"ca": secret, "cert": secret, "key": secret}
    values = closed(
        namespace=text("|[A-Za-z0-9_][A-Za-z0-9._-]{0,199}"),
        image=closed(
            repository=text(r"\S*"),
            tag=text(r"[\w.-]*"),
            digest=text("|sha256:[0-9a-f]{64}"),
            pullPolicy=one_of("Always", "IfNotPresent", "Never"),
        ),
        imagePullSecrets=listed(closed("name", name=text())),
        agent=closed(
            enabled=BOOLEAN,
            image=text(r"\S*"),
            replicas=whole(0),
            command=listed(text()),
            args=listed(text()),
            env=variables,
            ports=listed(
                closed(
                    "containerPort",
                    containerPort=whole(1, 65535),
                    name=text(),
                    protocol=one_of("TCP", "UDP", "SCTP"),
                )
            ),
            resources=FREE,
            volumes=volumes,
            volumeMounts=volumes,
            runAsUser=whole(1, 2**31 - 1),
            readOnlyRootFilesystem=BOOLEAN,
            token=secret,
            previousTokenKey=text(f"|{key}"),
            types=types,
            scopes=scopes,
            shutdownSeconds=whole(0),
        ),
        kafka=closed(
            brokers=listed(text(r"([A-Za-z0-9._-]+|\[[0-9A-Fa-f:.]+\]):[0-9]{1,5}")),
            tls=closed(enabled=BOOLEAN, **tls),
            sasl=closed(
                mechanism=one_of("", "PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"),
                username=text(),
                password=secret,
                tokenHook=text(r"|[\w.]+:\w+"),
            ),
        ),
        redis=closed(
            url=text(r"|rediss?(\+sentinel|\+cluster)?://\S+"),
            password=secret,
            sentinelPassword=secret,
            tls=closed(**tls),
        ),
        acceptOpenRedis=BOOLEAN,
        durability=one_of("", "fsync", "journal", "none"),
        acceptDuplicates=BOOLEAN,
        handlers=listed(text(r"[^,\s]+")),
        plugins=FREE,
        secrets=named(needed_secret),
        lanes=listed(text("[^,]+")),
        limits={"type": "object", "additionalProperties": model["$defs"]["LimitSettings"]},
        longestSendSeconds=whole(1, 3600),
        credentials=named(
            closed(
                "role",
                "token",
                role=one_of("agent", "viewer", "approver", "operator", "provider", "monitor"),
                token=needed_secret,
                previousTokenKey=text(key),
                types=types,
                scopes=scopes | {"minItems": 1},
            )
        ),
        keyring=listed(
            closed(
                *("name", "roles", "public_key"),
                name=text(),
                roles=listed(one_of(*ROLES)) | {"minItems": 1},
                public_key=text("[A-Za-z0-9+/]{43}="),
                not_after=text(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(Z|[+-]\d\d:\d\d)"),
            )
        ),
        receiptKey=secret,
        dataKey=secret,
        settings=closed(**settings),
        sidecar=closed(
            native=BOOLEAN,
            roles=listed(one_of("consumer", "worker", "relay")),
            port=whole(1024, 65535),
            env=variables,
            readiness=BOOLEAN,
            drainToken=text() | {"description": "It has no effect."},
            resources=FREE,
        ),
        hub=closed(enabled=BOOLEAN, replicas=whole(1), resources=FREE),
        check=closed(enabled=BOOLEAN),
        migrate=closed(enabled=BOOLEAN, fromRedis=text("([^:]*://[^:@]*@)?[^@]*")),
        pod=closed(
            serviceAccountName=text(),
            automountServiceAccountToken=BOOLEAN,
            labels=labels,
            annotations=labels,
            nodeSelector=labels,
            tolerations=listed(FREE),
            affinity=FREE,
        ),
        disruptionBudget=closed(
            enabled=BOOLEAN, maxUnavailable={"anyOf": [whole(1), text("[1-9][0-9]?%")]}
        ),
        networkPolicy=closed(enabled=BOOLEAN, **{"from": listed(FREE)}),
        monitoring=closed(
            podMonitor=BOOLEAN, prometheusRule=BOOLEAN, dashboard=BOOLEAN, labels=labels
        ),
        fullnameOverride=text("|[a-z][a-z0-9-]*"),
        **{"global": FREE},  # Helm adds it to a chart that another depends on.
    )
    pair = {"dependencies": {"name": ["key"], "key": ["name"]}}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        **values,
        "definitions": {"secret": closed(name=text("[a-z0-9.-]+"), key=text(key)) | pair},
    }


if __name__ == "__main__":
    PATH.write_text(json.dumps(build(), indent=1) + "\n")
