"""Secrets in configuration, and keeping them out of everything that Onceward writes."""

import os
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, SecretStr

_MIN_CHARS = 6  # Blanking out anything shorter would garble ordinary words.
_USERINFO = re.compile(r"(?<=://)[^/\s@]+@")
_known: set[str] = set()


def _read(source: Any) -> Any:
    value = source
    if isinstance(source, dict) and list(source) == ["file"]:
        try:
            value = Path(source["file"]).read_text(encoding="utf-8-sig").strip()
        except (OSError, UnicodeError, TypeError) as error:
            cause = getattr(error, "strerror", "it is not UTF-8 text")
            raise ValueError(f"cannot read the secret in {source['file']}: {cause}") from None
    elif isinstance(source, dict) and list(source) == ["env"]:
        value = os.environ.get(str(source["env"]))
        if value is None:
            raise ValueError(f"the environment variable {source['env']} is not set")
    elif isinstance(source, SecretStr):
        value = source.get_secret_value()
    if not isinstance(value, str) or not value:
        raise ValueError("give a secret as {file: PATH}, {env: NAME} or a string that is not empty")
    if len(value) >= _MIN_CHARS:
        _known.add(value)
    return value


Secret = Annotated[SecretStr, BeforeValidator(_read)]
"""A field for a credential, given as `{file: PATH}`, `{env: NAME}` or a string.

Its value is blanked out of the errors that Onceward logs and stores.
"""


def scrub(text: str) -> str:
    for secret in _known:
        text = text.replace(secret, "***")
    return _USERINFO.sub("***@", text).encode(errors="replace").decode()


def describe(error: BaseException) -> str:
    """An exception from a plugin, as one line that is fit to be stored."""
    return scrub(f"{type(error).__name__}: {error}".removesuffix(": "))
