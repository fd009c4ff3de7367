"""Secrets in configuration, and keeping them out of everything that Onceward writes."""

import json
import os
import re
from functools import cache
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote, quote_plus

from pydantic import BeforeValidator, SecretStr

_MIN_CHARS = 6  # Blanking out anything shorter would garble ordinary words.
_USERINFO = re.compile(r"(?<=://)[^/\s@]+@")
_known: set[str] = set()


def _spellings(value: str) -> set[str]:
    """As it is, and as an error quotes it: in a URL, in a `repr` or in JSON."""
    raw = value.encode(errors="replace")
    in_urls = quote(raw), quote(raw, safe=""), quote_plus(raw)
    return {value, *in_urls, repr(value)[1:-1], repr(raw)[2:-1], json.dumps(value)[1:-1]}


def _read(source: Any) -> Any:
    value = source
    if isinstance(source, dict) and list(source) == ["file"]:
        try:
            raw = Path(source["file"]).expanduser().read_bytes()
            value = raw.decode(json.detect_encoding(raw)).replace("\r\n", "\n").strip()
        except (OSError, UnicodeError, TypeError, RuntimeError) as error:
            cause = "it is not UTF-8 text" if isinstance(error, UnicodeError) else error
            cause = getattr(error, "strerror", cause)
            raise ValueError(f"cannot read the secret in {source['file']}: {cause}") from None
    elif isinstance(source, dict) and list(source) == ["env"]:
        value = os.environ.get(str(source["env"]))
        if value is None:
            raise ValueError(f"the environment variable {source['env']} is not set")
        value = value.rstrip("\r\n")  # Left by an env file from Windows, or `echo` into a Secret.
    elif isinstance(source, SecretStr):
        value = source.get_secret_value()
    if not isinstance(value, str) or not value:
        raise ValueError("give a secret as {file: PATH}, {env: NAME} or a string that is not empty")
    if len(value) >= _MIN_CHARS:
        _known.update(_spellings(value))
    return value


Secret = Annotated[SecretStr, BeforeValidator(_read)]
"""A field for a credential, given as `{file: PATH}`, `{env: NAME}` or a string.

Its value is blanked out of the errors that Onceward logs and stores.
"""


@cache
def _in_any_json(spelling: str) -> re.Pattern[str]:
    """Encoders escape more than they must: PHP's a slash, .NET's a plus, Gson an equals sign."""

    def either(char: str) -> str:
        plain = r"\\?/" if char == "/" else re.escape(char)
        return plain if char.isalnum() else rf"(?:\\u(?i:{ord(char):04x})|{plain})"

    return re.compile("".join(map(either, spelling)))


def scrub(text: str) -> str:
    found = [it for it in _known if it in text]
    if "\\u" in text or "\\/" in text:
        found += [escaped for it in list(_known) for escaped in _in_any_json(it).findall(text)]
    # The longest first, or a secret that holds another would be left in part.
    for secret in sorted(found, key=len, reverse=True):
        text = text.replace(secret, "***")
    return _USERINFO.sub("***@", text).encode(errors="replace").decode()


def describe(error: BaseException) -> str:
    """An exception from a plugin, as one line that is fit to be stored."""
    return scrub(f"{type(error).__name__}: {error}".removesuffix(": "))
