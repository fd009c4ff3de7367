"""How to reach Kafka, and what the namespace's topics are called."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple, Self

from pydantic import (
    AwareDatetime,
    BaseModel,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from onceward.settings.reach import Limited
from onceward.settings.security import is_loopback

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9._-]*")
_ADDRESS = re.compile(r"(?:[A-Za-z0-9._-]+|\[[0-9A-Fa-f:.]+\]):([0-9]{1,5})")
_HOOK = re.compile(r"\w+(\.\w+)*:\w+")

_EXTENSION = re.compile(r"(?!auth=)[A-Za-z]+=[ -~]+")


class Topics(NamedTuple):
    actions: str
    control: str
    outbox: str
    dead: str
    journal: str
    history: str


class IntakeTopic(Limited):
    model_config = ConfigDict(extra="forbid")

    type: str = Field(
        default="",
        description="The type whose payload each record's value is. Leave it out for CloudEvents.",
    )
    since: AwareDatetime | Literal["earliest"] = Field(
        description="Records before this time are skipped. With earliest, all in the topic are run."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.type and self.types) or not (self.type or self.types or self.scopes):
            raise ValueError("give either type, for plain JSON, or types or scopes for CloudEvents")
        return self

    def includes(self, timestamp_ms: int) -> bool:
        return self.since == "earliest" or timestamp_ms >= round(self.since.timestamp() * 1000)


class KafkaSettings(BaseModel):
    namespace: str = Field(
        default="onceward",
        description="Prefix of every topic and store key. Sidecars that share it share the work.",
    )
    kafka: str | None = Field(default=None, description="Kafka brokers: HOST:PORT,HOST:PORT.")
    kafka_group: str | None = Field(
        default=None, description="Consumer group. Default: the namespace."
    )

    topic_actions: str | None = Field(
        default=None, description="Topic of proposed actions. Default: NAMESPACE.actions."
    )
    topic_control: str | None = Field(
        default=None, description="Topic of control events. Default: NAMESPACE.control."
    )
    topic_outbox: str | None = Field(
        default=None, description="Topic of receipts and states. Default: NAMESPACE.outbox."
    )
    topic_dead: str | None = Field(
        default=None, description="Topic of dead letters. Default: NAMESPACE.dead."
    )
    topic_journal: str | None = Field(
        default=None, description="Topic of the store's journal. Default: NAMESPACE.journal."
    )
    topic_history: str | None = Field(
        default=None, description="Topic of actions' histories. Default: NAMESPACE.history."
    )
    kafka_intake: dict[str, IntakeTopic] = Field(
        default={},
        description="Existing topics to take actions from, by name: since, either type or types, "
        "and optionally scopes.",
    )
    kafka_create_topics: bool = Field(
        default=True,
        description="Create missing topics, and set what the journal and the dead letters need.",
    )
    kafka_partitions: int = Field(
        default=6,
        ge=1,
        le=10_000,
        description="Partitions of a new actions, outbox or history topic.",
    )
    kafka_replication: int | None = Field(
        default=None,
        ge=1,
        le=100,
        description="Replicas of a new topic. Default: 3, or every broker if there are fewer.",
    )

    kafka_tls: bool = Field(default=False, description="Connect to Kafka with TLS.")
    kafka_tls_ca: Path | None = Field(
        default=None, description="PEM file of the brokers' CA. Default: the system's."
    )
    kafka_tls_cert: Path | None = Field(
        default=None, description="PEM file of the client certificate, for mutual TLS."
    )
    kafka_tls_key: Path | None = Field(
        default=None, description="PEM file of its unencrypted key. Default: the certificate's."
    )
    kafka_sasl: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"] | None = Field(
        default=None, description="SASL mechanism."
    )
    kafka_username: str | None = Field(default=None, description="User name for PLAIN and SCRAM.")
    kafka_password_file: Path | None = Field(
        default=None, description="File that holds the password for PLAIN and SCRAM."
    )
    kafka_token_hook: str | None = Field(
        default=None,
        description="MODULE:FUNCTION that returns an OAUTHBEARER token for each new connection.",
    )
    kafka_sasl_extensions: dict[str, str] = Field(
        default={}, description="Sent with an OAUTHBEARER token, such as logicalCluster."
    )
    kafka_insecure: bool = Field(
        default=False,
        description="Let PLAIN or OAUTHBEARER reach another machine without TLS, as in a mesh.",
    )

    kafka_instance_id: str | None = Field(
        default=None,
        description="Static group membership: an id unique to this pod that survives restarts.",
    )
    kafka_session_timeout: float = Field(
        default=30,
        ge=1,
        le=1800,
        description="Seconds of silence after which the group gives this pod's partitions away.",
    )
    kafka_compression: Literal["none", "gzip", "snappy", "lz4", "zstd"] = Field(
        default="none", description="Codec for what Onceward writes. It reads every codec."
    )

    @property
    def topics(self) -> Topics:
        """The topics' names, with defaults filled in."""
        return Topics(
            *(getattr(self, f"topic_{use}") or f"{self.namespace}.{use}" for use in Topics._fields)
        )

    @property
    def input_topics(self) -> list[str]:
        """The topics that the consumer group reads."""
        return [self.topics.actions, self.topics.control, *self.kafka_intake]

    @property
    def group(self) -> str:
        """The consumer group's name, with the default filled in."""
        return self.kafka_group or self.namespace

    @property
    def kafka_local_only(self) -> bool:
        """Whether the credential is sent in the clear, and so must stay on this machine."""
        in_clear = self.kafka_sasl in ("PLAIN", "OAUTHBEARER") and not self.kafka_tls
        return in_clear and not self.kafka_insecure

    def kafka_exposure(self, hosts: Iterable[str]) -> str:
        """Why the credential may not be sent to these brokers. Empty if it may."""
        remote = [host for host in hosts if not is_loopback(host)]
        if not (remote and self.kafka_local_only):
            return ""
        return (
            f"kafka_sasl {self.kafka_sasl} would send its credential to {remote[0]} in the clear; "
            "set kafka_tls, or kafka_insecure if something else encrypts the connection"
        )

    @field_validator("kafka_sasl", mode="before")
    @classmethod
    def _fold_kafka_sasl(cls, value: object) -> object:
        return value.upper() if isinstance(value, str) else value

    @field_validator("namespace", "kafka_instance_id", *(f"topic_{use}" for use in Topics._fields))
    @classmethod
    def _check_kafka_name(cls, value: str | None, info: ValidationInfo) -> str | None:
        limit = 200 if info.field_name == "namespace" else 249
        if value is not None and not (_NAME.fullmatch(value) and len(value) <= limit):
            raise ValueError(
                f"{info.field_name} must be 1 to {limit} ASCII letters, digits, '.', '_' or '-', "
                "and not start with '.' or '-'"
            )
        return value

    @field_validator("kafka", mode="before")
    @classmethod
    def _join_kafka_addresses(cls, value: object) -> object:
        return ",".join(map(str, value)) if isinstance(value, list) else value

    @field_validator("kafka")
    @classmethod
    def _check_kafka_addresses(cls, value: str | None) -> str | None:
        if value is None:
            return None
        addresses = [address.strip() for address in value.split(",")]
        for address in addresses:
            match = _ADDRESS.fullmatch(address)
            if not match or not 0 < int(match[1]) < 65536:
                # Not quoted back: a URL may hold a password.
                raise ValueError(
                    "kafka must be HOST:PORT, or several separated by commas, with no scheme or "
                    "credentials; for example broker-1:9092,broker-2:9092"
                )
        return ",".join(addresses)

    @field_validator("kafka_token_hook")
    @classmethod
    def _check_kafka_token_hook(cls, value: str | None) -> str | None:
        if value is not None and not _HOOK.fullmatch(value):
            raise ValueError("kafka_token_hook must be MODULE:FUNCTION, such as auth.msk:token")
        return value

    @model_validator(mode="after")
    def _check_kafka_relations(self) -> Self:
        uses: dict[str, str] = {}
        for use, topic in zip(Topics._fields, self.topics, strict=True):
            if uses.setdefault(topic, use) != use:
                raise ValueError(
                    f"topic_{uses[topic]} and topic_{use} are both {topic}; give each its own topic"
                )

        for topic, plain in self.kafka_intake.items():
            if topic in uses or not (_NAME.fullmatch(topic) and len(topic) <= 249):
                raise ValueError(f"kafka_intake names {topic[:249]!r}; name a topic of your own")
            if plain.type.startswith("onceward."):
                raise ValueError(f"kafka_intake gives {topic} a control event; give it an action")

        for name, needed in (
            ("kafka_tls_ca", "kafka_tls"),
            ("kafka_tls_cert", "kafka_tls"),
            ("kafka_tls_key", "kafka_tls_cert"),
        ):
            if getattr(self, name) and not getattr(self, needed):
                raise ValueError(f"{name} is set but {needed} is not; set both or neither")

        by_token = self.kafka_sasl == "OAUTHBEARER"
        by_password = self.kafka_sasl is not None and not by_token
        for name, wanted, mechanisms in (
            ("kafka_username", by_password, "PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512"),
            ("kafka_password_file", by_password, "PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512"),
            ("kafka_token_hook", by_token, "OAUTHBEARER"),
        ):
            if wanted and not getattr(self, name):
                raise ValueError(f"kafka_sasl is {self.kafka_sasl}, which needs {name}; set it")
            if getattr(self, name) and not wanted:
                raise ValueError(f"{name} is unused; remove it, or set kafka_sasl to {mechanisms}")

        if self.kafka_sasl_extensions and not by_token:
            raise ValueError("kafka_sasl_extensions is unused; remove it, or use OAUTHBEARER")
        if not all(_EXTENSION.fullmatch("=".join(it)) for it in self.kafka_sasl_extensions.items()):
            raise ValueError(
                "kafka_sasl_extensions takes names of ASCII letters, other than auth, and values "
                "of printable ASCII"
            )

        addresses = self.kafka.split(",") if self.kafka else []
        if exposure := self.kafka_exposure(it.rpartition(":")[0].strip("[]") for it in addresses):
            raise ValueError(exposure)
        return self
