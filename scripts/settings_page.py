"""Writes docs/settings.md from the settings' model."""

from pathlib import Path
from typing import Literal, get_args, get_origin

from onceward.settings.model import Settings, by_section

PATH = Path(__file__).parents[1] / "docs/settings.md"

OPENING = """# Settings

Each setting is a flag (`--max-attempts`), a variable (`ONCEWARD_MAX_ATTEMPTS`) and a key of the
`--config` file (`max_attempts`), in that order of precedence. An unknown one is an error. In a
flag or a variable, a list has commas and a mapping is JSON. Times are in seconds. Relative paths
start from the working directory, or under `onceward mcp` from the configuration's folder.

A sidecar needs `kafka` and `redis`, or else `embedded`. Missing settings never select embedded
mode, since one typo would then give every pod a store of its own.
"""


def build() -> str:
    lines = [OPENING]
    for title, names in by_section().items():
        lines += [f"## {title}\n", "| Setting | Default | Meaning |", "|---|---|---|"]
        lines += [*map(_row, names), ""]
    return "\n".join(lines)


def _row(name: str) -> str:
    field = Settings.model_fields[name]
    value = field.default
    text = ",".join(value) if isinstance(value, tuple) else str(value).lower()
    default = "" if value in (None, (), {}) and value is not False else f"`{text}`"
    kinds = (field.annotation, *get_args(field.annotation))
    values = [it for kind in kinds if get_origin(kind) is Literal for it in get_args(kind)]
    meaning = field.description or ""
    if not all(it in meaning for it in values):
        meaning += f" The choices are {', '.join(f'`{it}`' for it in values)}."
    return f"| `{name}` | {default} | {meaning} |"


if __name__ == "__main__":
    PATH.write_text(build())
