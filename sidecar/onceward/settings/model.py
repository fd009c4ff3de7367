"""All settings, and the relations between those of different sections."""

from pathlib import Path
from typing import Annotated, Literal, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from onceward.secrets import Secret
from onceward.settings.http import HttpSettings
from onceward.settings.kafka import KafkaSettings
from onceward.settings.observe import ObserveSettings
from onceward.settings.reach import Limited
from onceward.settings.redis import RedisSettings
from onceward.settings.work import Listed, WorkSettings

Need = Literal["unknown", "stalled", "awaiting_approval", "quarantined", "alarm"]
_one_or_more = BeforeValidator(lambda it: it if isinstance(it, list | tuple) else [it])


class NotifySettings(Limited):
    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    url: Secret
    """That of a chat is a credential."""
    secret: Annotated[tuple[Secret, ...], _one_or_more] = ()
    when: Annotated[tuple[Need, ...], Listed] = Field(default=get_args(Need), min_length=1)
    console: str | None = Field(default=None, max_length=200, pattern=r"^https?://[^\s<>|?#@]+$")
    insecure: bool = False
    ca_file: Path | None = None
    proxy: str | None = None


class Settings(ObserveSettings, HttpSettings, WorkSettings, RedisSettings, KafkaSettings):
    model_config = ConfigDict(
        extra="forbid", allow_inf_nan=False, hide_input_in_errors=True, coerce_numbers_to_str=True
    )

    durability: Literal["fsync", "journal", "none"] = Field(
        default="fsync",
        description="fsync: one Redis with an append-only file. journal: any Redis, backed by a "
        "Kafka topic. none: for development only.",
    )
    embedded: bool = Field(
        default=False, description="Keep everything in data_dir, with no Kafka or Redis."
    )
    data_dir: Path = Field(
        default=Path(".onceward"),
        description="The folder of embedded mode. Give a whole path if the command is run from "
        "more than one directory.",
    )
    keyring: Path | None = Field(
        default=None, description="A YAML file of the public keys that may sign control events."
    )
    data_key_file: Path | None = Field(
        default=None,
        description="A file with a key of 64 hex digits, to encrypt the store and the journal. "
        "During a rotation it has the new key, and the old one on a second line.",
    )
    notify: dict[Annotated[str, Field(pattern=r"^[\w.-]{1,64}$")], NotifySettings] = Field(
        default={},
        description="Who is told when an action needs a person. By name: url, and optionally "
        "secret, when, console, types, scopes, insecure, ca_file and proxy.",
    )
    config: Path | None = Field(default=None, description="A YAML file of settings.")

    @model_validator(mode="after")
    def _check_mode(self) -> Self:
        if self.embedded and (self.kafka or self.redis):
            raise ValueError("embedded uses neither kafka nor redis; leave out one or the other")
        if self.embedded and self.durability == "journal":
            raise ValueError("embedded has no journal; leave durability out")
        if not self.embedded and "data_dir" in self.model_fields_set:
            raise ValueError("data_dir is for embedded mode; add --embedded, or leave it out")
        return self


def by_section() -> dict[str, list[str]]:
    """The names of the settings, as the manual and `onceward run --help` group them."""
    models: dict[str, type[BaseModel]] = {
        "Work": WorkSettings,
        "HTTP": HttpSettings,
        "Kafka": KafkaSettings,
        "Redis": RedisSettings,
        "Logs, traces and audit": ObserveSettings,
    }
    sections = {title: list(model.model_fields) for title, model in models.items()}
    grouped = {name for names in sections.values() for name in names}
    return {"General": [name for name in Settings.model_fields if name not in grouped], **sections}
