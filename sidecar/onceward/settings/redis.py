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
    redis_ca_file: Path | None = Field(
        default=None, description="PEM certificates to trust for Redis, beside the system's."
    )
    redis_cert_file: Path | None = Field(
        default=None, description="The PEM client certificate for a Redis that asks for one."
    )
    redis_key_file: Path | None = Field(
        default=None,
        description="The unencrypted PEM key of that certificate, unless its file holds the key.",
    )
    journal_checkpoint: float = Field(
        default=3600,
        ge=1,
        le=30 * 86400,
        description="With durability journal: the least seconds between checkpoints.",
    )
    redis_timeout: float = Field(
        default=10.0,
        gt=0,
        le=300,
        description="Seconds that one Redis call may take, retries included.",
    )
