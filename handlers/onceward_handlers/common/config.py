"""The types that configuration and payloads are made of."""

import ipaddress
import re
import ssl
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import (
    AfterValidator,
    AwareDatetime,
    BaseModel,
    ConfigDict,
    Field,
    TypeAdapter,
    model_validator,
)

_YEAR_S = 366 * 86400
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")
_LINE_BREAK = re.compile(r"[\r\n\u2028\u2029]")
# No quotes, comments, lists or the relay signs % and !, so one address is one recipient.
_ADDRESS = re.compile(
    r"(?!.*=\?)[\w#$&'*+/=?^`{|}~-]+(\.[\w#$&'*+/=?^`{|}~-]+)*@[a-z\d][a-z\d-]*(\.[a-z\d-]+)*",
    re.ASCII | re.IGNORECASE,
)


class Closed(BaseModel):
    """Refuses fields that it does not know, since a misspelt one would else be ignored."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, hide_input_in_errors=True)


def _no_controls(text: str) -> str:
    if _CONTROL.search(text):
        raise ValueError("control characters are not allowed")
    return text


def _one_line(text: str) -> str:
    if _LINE_BREAK.search(text):
        raise ValueError("line breaks are not allowed")
    return text


def _one_address(text: str) -> str:
    if not _ADDRESS.fullmatch(text):
        raise ValueError("give one plain address, as in name@example.com")
    return text


def _in_range(at: datetime) -> datetime:
    if not 1900 <= at.year <= 9000:
        raise ValueError("the year must be from 1900 to 9000")
    return at.astimezone(UTC)


def _from_home(path: Path) -> Path:
    try:
        return path.expanduser()
    except RuntimeError:
        raise ValueError(f"cannot find the home folder {path.parts[0]}") from None


def _certificates(path: Path) -> Path:
    try:
        ssl.create_default_context(cafile=path)
    except OSError as error:
        raise ValueError(f"cannot read certificates from {path}: {error.strerror}") from None
    return path


Text = Annotated[str, AfterValidator(_no_controls)]
Line = Annotated[Text, AfterValidator(_one_line)]
Address = Annotated[str, Field(max_length=254), AfterValidator(_one_address)]
Moment = Annotated[AwareDatetime, AfterValidator(_in_range)]
Reference = Annotated[
    str,
    Field(
        min_length=1,
        max_length=200,
        coerce_numbers_to_str=True,
        description="Your own name for this action, such as an order number. It is the key.",
    ),
]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,63}$")]
Timeout = Annotated[float, Field(gt=0, le=3600)]
Seconds = Annotated[float, Field(ge=0, le=_YEAR_S)]
UserPath = Annotated[Path, AfterValidator(_from_home)]
CaFile = Annotated[UserPath, AfterValidator(_certificates)]


class Timing(Closed):
    """What is known of how a provider behaves, in seconds. See `onceward.effect`."""

    timeout: Timeout
    settle: Seconds
    key_window: Seconds | None = None
    callback_within: Seconds | None = None

    @model_validator(mode="after")
    def _check_window(self) -> Self:
        if self.key_window and self.key_window <= self.timeout + self.settle:
            raise ValueError("key_window must be longer than timeout plus settle, or be left out")
        return self

    def terms(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in Timing.model_fields}


Section = TypeVar("Section", bound=BaseModel)


def by_provider(model: type[Section], section: Any) -> dict[str, Section]:
    """Read a section that configures one or more providers under names of the user's choice."""
    shape = Annotated[dict[Name, model], Field(min_length=1)]  # type: ignore[valid-type]
    providers: dict[str, Section] = TypeAdapter(shape).validate_python(section)
    return providers


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
