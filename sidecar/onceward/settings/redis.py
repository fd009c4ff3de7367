"""How to reach Redis."""

from pathlib import Path

from pydantic import BaseModel, Field, SecretStr


class RedisSettings(BaseModel):
    redis: SecretStr | None = Field(
        default=None,
        description="The store's URL: redis://[USER:PASSWORD@]HOST[:PORT][/DB], "
        "redis+sentinel://HOST:PORT,HOST:PORT/SERVICE or redis+cluster://HOST:PORT,HOST:PORT. "
        "Write rediss for TLS.",
    )
    redis_password_file: Path | None = Field(
        default=None,
        description="A file that holds the Redis password. It is read for each new connection.",
    )
    redis_sentinel_password_file: Path | None = Field(
        default=None, description="A file that holds the Sentinels' own password, if they have one."
    )
    redis_tls_ca: Path | None = Field(
        default=None, description="PEM file of the servers' CA. Default: the system's."
    )
    redis_tls_cert: Path | None = Field(
        default=None, description="PEM file of the client certificate, for mutual TLS."
    )
    redis_tls_key: Path | None = Field(
        default=None, description="PEM file of its unencrypted key. Default: the certificate's."
    )
    journal_checkpoint: float = Field(
        default=3600,
        ge=1,
        le=30 * 86400,
        description="With durability journal: the least seconds between checkpoints.",
    )
    redis_timeout: float = Field(
        default=10,
        gt=0,
        le=300,
        description="Seconds that one Redis call may take, retries included.",
    )
