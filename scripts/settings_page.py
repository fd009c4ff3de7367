"""Writes docs/settings.md from the settings' model."""

from pathlib import Path

from pydantic import BaseModel

from onceward.settings.http import HttpSettings
from onceward.settings.kafka import KafkaSettings
from onceward.settings.model import Settings
from onceward.settings.observe import ObserveSettings
from onceward.settings.redis import RedisSettings
from onceward.settings.work import WorkSettings

PATH = Path(__file__).parents[1] / "docs/settings.md"

OPENING = """# Settings

Each setting is a flag (`--max-attempts`), a variable (`ONCEWARD_MAX_ATTEMPTS`) and a key of the
`--config` file (`max_attempts`), in that order of precedence. An unknown one is an error. In a
flag or a variable, a list has commas and a mapping is JSON. Times are in seconds. Relative paths
start from the working directory.

A sidecar needs `kafka` and `redis`, or else `embedded`. Missing settings never select embedded
mode, since one typo would then give every pod a store of its own.
"""
SECTIONS: dict[str, type[BaseModel]] = {
    "Work": WorkSettings,
    "HTTP": HttpSettings,
    "Kafka": KafkaSettings,
    "Redis": RedisSettings,
    "Logs, traces and audit": ObserveSettings,
}


def build() -> str:
    groups = {title: list(model.model_fields) for title, model in SECTIONS.items()}
    grouped = {name for names in groups.values() for name in names}
    lines = [OPENING]
    general = [name for name in Settings.model_fields if name not in grouped]
    for title, names in {"General": general, **groups}.items():
        lines += [f"## {title}\n", "| Setting | Default | Meaning |", "|---|---|---|"]
        lines += [*map(_row, names), ""]
    return "\n".join(lines)


def _row(name: str) -> str:
    field = Settings.model_fields[name]
    value = field.default
    text = ",".join(value) if isinstance(value, tuple) else str(value).lower()
    default = "" if value in (None, (), {}) and value is not False else f"`{text}`"
    return f"| `{name}` | {default} | {field.description} |"


if __name__ == "__main__":
    PATH.write_text(build())
