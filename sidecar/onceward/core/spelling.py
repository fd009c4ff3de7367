"""The one spelling of a typed key, such as a UUID or a time. Action ids depend on every byte."""

from collections.abc import Callable
from datetime import UTC, date, datetime, time
from decimal import Decimal
from functools import lru_cache
from ipaddress import ip_address
from typing import Any

from pydantic_core import SchemaValidator, to_json, to_jsonable_python

Form = tuple[str, ...]
"""The types that a field is read as, in the order in which they are tried.

Each is one of `TYPES` or `ADDRESSES`, or `str` followed by some of `TEXT_OPTIONS`. `any` takes a
value as it is. A type followed by `strict` reads only the strings that pydantic's strict mode does.
"""

TYPES = ("int", "uuid", "decimal", "float", "datetime", "date", "time", "timedelta")
"""`datetime` comes before `date`, which would take midnight in any zone for the same day."""
ADDRESSES = ("ip", "url", "email")
TEXT_OPTIONS = ("strip_whitespace", "to_lower", "to_upper")

_ANY_DAY = date(2000, 1, 2)
_SCALARS = (str, int, float, Decimal)


def normal(form: Form, value: Any) -> Any:
    """The JSON value that stands for all spellings of this one. None if the form cannot read it."""
    if isinstance(value, bool) or not isinstance(value, _SCALARS):
        return None
    # A float stands for the decimal number that was written, and not for its binary neighbour.
    exact = Decimal(repr(value)) if isinstance(value, float) else value
    for kind in form:
        try:
            return _spell(_reader(kind)(exact))
        except (ValueError, ArithmeticError):
            continue
    return None


def usual_spellings(form: Form, value: Any) -> list[Any]:
    """The ways in which common libraries write a value that is in its normal spelling."""
    form = tuple([kind.removesuffix(" strict") for kind in form])
    if "uuid" in form and isinstance(value, str):
        plain = [value, value.replace("-", ""), f"{{{value}}}"]
        return [*plain, *[it.upper() for it in plain], f"urn:uuid:{value}"]
    if "datetime" in form and isinstance(value, str):
        moment, zones = value.removesuffix("Z"), ["Z", "+00:00"] if value[-1] == "Z" else [""]
        if "." in moment:
            moments = [moment, moment.removesuffix("000")]
        else:
            moments = [moment, f"{moment}.000", f"{moment}.000000"]
        return [it + zone for it in moments for zone in zones]
    if "decimal" in form and isinstance(value, Decimal) and abs(value.adjusted()) < 20:
        return [it for places in range(5) if Decimal(it := f"{value:.{places}f}") == value]
    return []


@lru_cache
def _reader(kind: str) -> Callable[[Any], Any]:
    type, *options = kind.split()
    if type in ("ip", "email"):
        return ip_address if type == "ip" else _email
    schema: Any = {"type": type, "allow_inf_nan": False} | dict.fromkeys(options, True)
    validator = SchemaValidator(schema)
    if "strict" in options:
        return lambda value: validator.validate_json(to_json(value))
    return validator.validate_python


def _email(value: Any) -> str:
    """The domain has no case. The part before it may have."""
    mailbox, domain = str(value).strip().rsplit("@", 1)
    return f"{mailbox}@{domain.lower()}"


def _spell(value: Any) -> Any:
    if isinstance(value, _SCALARS):
        return value
    if isinstance(value, datetime) and value.tzinfo:
        value = value.astimezone(UTC)
    elif isinstance(value, time) and value.tzinfo:
        value = datetime.combine(_ANY_DAY, value).astimezone(UTC).timetz()
    return to_jsonable_python(value)
