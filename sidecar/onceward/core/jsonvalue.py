"""Exact JSON: reading, writing, and one canonical form by which payloads are compared.

A JSON value is None, a bool, int, float, Decimal or str, a list of values, or a dict from str to
values. A float stands for the shortest decimal that reads back as it, so `0.1` is one tenth.
"""

import json
import math
from collections.abc import Callable
from decimal import Decimal, InvalidOperation
from enum import Enum
from hashlib import sha256
from operator import is_
from typing import Any, NoReturn
from zlib import crc32

import msgspec

from onceward.errors import BadInput

MAX_BYTES = 256 * 1024
MAX_DEPTH = 64
"""Arrays and objects inside one another. A scalar has depth 0."""
MAX_DIGITS = 1000
"""Significant digits of one number, and how far from the decimal point its first may be."""

_MAX_MARKS = 32
_MAX_PADDING = 20
_PADDED = 10 ** (_MAX_PADDING + 1)
_TOO_LONG = 10**MAX_DIGITS
_MAX_WRITTEN_DEPTH = 2 * MAX_DEPTH  # Leaves room for an envelope around the deepest payload.
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"000000000")
_LONG_RUN = b"0" * (MAX_DIGITS + 1)
_BOM = b"\xef\xbb\xbf"
_BACKSLASH = ord("\\")

_encode = msgspec.json.Encoder(decimal_format="number").encode
_encode_sorted = msgspec.json.Encoder(order="sorted").encode


def loads(data: bytes | str, *, max_depth: int = MAX_DEPTH, keep_scale: bool = False) -> Any:
    """Read UTF-8 JSON without changing any number, or raise `BadInput` naming the cause.

    A number with a fraction or an exponent is a float where that is the same number, and otherwise
    a Decimal. With `keep_scale`, one with trailing zeros such as `10.50` is a Decimal too, so that
    `dumps` writes it as it came. The caller checks the size.
    """
    if isinstance(data, str):
        data = data.encode(errors="surrogatepass")
    data = data.removeprefix(_BOM)
    try:
        value = (_decode_scaled if keep_scale else _decode)(data)
        # The fast decoder keeps the last of two equal keys. Each dropped key takes a colon with
        # it, and only an escaped colon could make up for that.
        doubtful = (
            ((written := _encode(value)) != data and written.count(b":") != data.count(b":"))
            or (_BACKSLASH in data and (b"\\u003a" in data or b"\\u003A" in data))
            or (len(data) > MAX_DIGITS and _many_digits(data))
        )
    except (ValueError, msgspec.DecodeError):
        doubtful = True
    except RecursionError:
        raise _too_deep() from None
    if doubtful:
        value = _loads_carefully(data, _scaled_number if keep_scale else read_number)
    if data.count(b"{") + data.count(b"[") > max_depth and _deeper(value, max_depth):
        raise _too_deep()
    return value


def may_pass_a_limit(data: bytes) -> bool:
    """False if JSON surely has no integer that is too long, and is not nested too deeply."""
    return _many_digits(data) or data.count(b"{") + data.count(b"[") > MAX_DEPTH


def _many_digits(data: bytes) -> bool:
    return len(data) > MAX_DIGITS and _LONG_RUN in data.translate(_DIGITS_TO_ZERO)


def dumps(value: Any) -> bytes:
    """Write compact UTF-8 JSON, keys in their order and Decimals as numbers.

    Tuples, enums and `msgspec.Raw` are accepted too. Anything else, and NaN, is a `ValueError`.
    """
    _check((value,), _MAX_WRITTEN_DEPTH)
    return _encode(value)


def canonical(value: Any) -> bytes:
    r"""The one spelling of a JSON value. Fingerprints and signatures rest on it: it never changes.

    It is UTF-8 JSON without white space, in which:

    - An object's members are ordered by the UTF-8 bytes of their keys.
    - A string escapes `"` and `\` with a backslash; U+0008, U+0009, U+000A, U+000C and U+000D as
      `\b`, `\t`, `\n`, `\f` and `\r`; and the rest below U+0020 as `\u00xx` in lower case. Nothing
      else is escaped, and nothing is normalised.
    - Zero is `0`. Any other number is exactly D times ten to the power E, for one integer D that
      does not end in 0. It is written in positional notation (`-12.5`, `0.001`, `100`), with no
      zero that could be left out but the one before the point. Where that would take more than 20
      zeros after D, or between the point and D, it is D, `e` and E instead (`1e21`, `-15e-30`).
    """
    return _encode_sorted(_normal(value, _MAX_WRITTEN_DEPTH))


def fingerprint(value: Any) -> bytes:
    """The first 16 bytes of the SHA-256 of the canonical form."""
    return sha256(canonical(value)).digest()[:16]


class Encoded(msgspec.Struct, frozen=True, gc=False):
    """All that is stored of a payload."""

    raw: bytes
    """As `dumps` writes it."""
    fingerprint: bytes
    field_marks: bytes
    """Two bytes for each of an object's first 32 fields by name; none for any other value.

    They outlive the payload, which is why they cannot wait for a conflict. They only help to word
    one. The fingerprint decides it.
    """
    only_integers: bool
    """If true, it has no number that a reader of floats could change."""


def encode(value: Any) -> Encoded:
    """It walks the value once, where `dumps` and `fingerprint` would each do so."""
    normal = _normal(value, _MAX_WRITTEN_DEPTH)
    fingerprint = sha256(_encode_sorted(normal)).digest()[:16]
    return Encoded(_encode(value), fingerprint, b"".join(_marks(normal)), normal is value)


def differing_fields(marks: bytes, other: Any) -> list[str]:
    """The fields of `other` that are new or changed since `marks` were taken, sorted.

    This is a hint. It misses removed fields, those past the 32nd, and about one change in 2,000.
    """
    known = {marks[at : at + 2] for at in range(0, len(marks), 2)}
    own = _marks(_normal(other, _MAX_WRITTEN_DEPTH))
    names = sorted(other) if own else ()
    return [name for name, mark in zip(names, own, strict=False) if mark not in known]


def read_number(text: str) -> float | Decimal:
    """A JSON number with a fraction or an exponent: a float if that is exact, else a Decimal."""
    near = float(text)
    shortest = repr(near)
    if shortest == text:
        return near
    try:
        exact = Decimal(text)
    except InvalidOperation:
        raise _too_long() from None
    if not _within_limits(exact):
        raise _too_long()
    return near if exact == Decimal(shortest) else exact


def _scaled_number(text: str) -> float | Decimal:
    number = read_number(text)
    if text[-1] == "0" and "e" not in text.lower() and repr(number) != text:
        return Decimal(text)
    return number


_decode = msgspec.json.Decoder(float_hook=read_number).decode
_decode_scaled = msgspec.json.Decoder(float_hook=_scaled_number).decode


def _loads_carefully(data: bytes, number: Callable[[str], float | Decimal]) -> Any:
    """The slow reader, which sees every key and can say what is wrong."""
    try:
        value = json.loads(
            data.decode(),
            object_pairs_hook=_object,
            parse_float=number,
            parse_int=_integer,
            parse_constant=_constant,
        )
        _encode(value)  # Finds lone surrogates.
    except UnicodeDecodeError as error:
        raise _invalid(f"byte {error.start + 1} is not UTF-8; send JSON as UTF-8") from None
    except UnicodeEncodeError:
        raise _invalid("a string holds a lone surrogate, which is half of a character") from None
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at")
        line = f"line {error.lineno}, " if error.lineno > 1 else ""
        raise _invalid(f"not valid JSON: {cause} at {line}column {error.colno}") from None
    except RecursionError:
        raise _too_deep() from None
    return value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for name, value in pairs:
        if name in members:
            raise _invalid(f"the key {name[:60]!r} appears twice in one object; keep one")
        members[name] = value
    return members


def _integer(text: str) -> int:
    if len(text.lstrip("-")) > MAX_DIGITS:
        raise _too_long()
    return int(text)


def _constant(text: str) -> NoReturn:
    raise _invalid(f"{text} is not a JSON number; send null or a string")


def _invalid(reason: str) -> BadInput:
    return BadInput("invalid_payload", reason)


def _too_deep() -> BadInput:
    return BadInput("too_deep", f"the JSON is nested more than {MAX_DEPTH} levels deep; flatten it")


def _too_long() -> BadInput:
    return _invalid(f"a number takes more than {MAX_DIGITS} digits; send it as a string")


def _within_limits(number: Decimal) -> bool:
    return (
        number.is_finite()
        and abs(number.adjusted()) < MAX_DIGITS
        and len(number.as_tuple().digits) <= MAX_DIGITS
    )


def _deeper(value: Any, limit: int) -> bool:
    level = [value] if type(value) in (dict, list) else []
    for _ in range(limit):
        level = [
            item
            for outer in level
            for item in (outer.values() if type(outer) is dict else outer)
            if type(item) is dict or type(item) is list
        ]
        if not level:
            return False
    return bool(level)


def _check(items: Any, room: int) -> None:
    """Refuse what the encoder would silently turn into something else, such as NaN into null."""
    if room < 0:
        raise ValueError("the value is nested too deeply, or contains itself")
    for item in items:
        kind = type(item)
        if kind is str or item is None or kind is bool:
            continue
        if kind is dict:
            for name in item:
                if type(name) is not str:
                    _check_key(name)
            _check(item.values(), room - 1)
        elif kind is list or kind is tuple:
            _check(item, room - 1)
        elif kind is int:
            if abs(item) >= _TOO_LONG:
                raise ValueError(f"a number takes more than {MAX_DIGITS} digits")
        elif kind is float or kind is Decimal:
            if not (math.isfinite(item) if kind is float else _within_limits(item)):
                raise ValueError(f"a number is NaN, infinite or over {MAX_DIGITS} digits long")
        elif isinstance(item, Enum):
            _check((item.value,), room)
        elif kind is not msgspec.Raw:
            raise ValueError(f"a value of type {kind.__name__} is not JSON")


def _check_key(name: Any) -> None:
    if not (isinstance(name, str) and isinstance(name, Enum)):
        raise ValueError(f"a key of type {type(name).__name__} is not JSON; use strings")


def _normal(value: Any, room: int) -> Any:
    """The value, or a copy in which each number that the encoder might spell otherwise is text."""
    kind = type(value)
    if room < 0:
        raise ValueError("the value is nested too deeply, or contains itself")
    if kind is dict:
        members = value
        for name, item in value.items():
            if type(name) is not str:
                _check_key(name)
            if type(item) is not str and (normal := _normal(item, room - 1)) is not item:
                members = value.copy() if members is value else members
                members[name] = normal
        return members
    if (kind is int and -_PADDED < value < _PADDED) or kind is str or kind is bool or value is None:
        return value
    if kind is list or kind is tuple:
        items = [_normal(item, room - 1) for item in value]
        return value if all(map(is_, items, value)) else items
    if kind is float and 1e-4 <= abs(value) < 1e16:  # Here repr is positional.
        return msgspec.Raw(repr(value).removesuffix(".0"))
    _check((value,), room)
    if kind is msgspec.Raw:
        return _normal(loads(bytes(value)), room)
    if isinstance(value, Enum):
        return _normal(value.value, room)
    return msgspec.Raw(_spell(Decimal(repr(value) if kind is float else value)))


def _spell(number: Decimal) -> str:
    if not number:
        return "0"
    sign = "-" if number.is_signed() else ""
    digits = "".join(map(str, number.as_tuple().digits)).rstrip("0")
    point = number.adjusted() + 1  # How many places come before the decimal point.
    exponent = point - len(digits)
    if exponent > _MAX_PADDING or -point > _MAX_PADDING:
        return f"{sign}{digits}e{exponent}"
    if exponent >= 0:
        return sign + digits + "0" * exponent
    if point > 0:
        return f"{sign}{digits[:point]}.{digits[point:]}"
    return f"{sign}0.{'0' * -point}{digits}"


def _marks(normal: Any) -> list[bytes]:
    fields = sorted(normal.items())[:_MAX_MARKS] if type(normal) is dict else ()
    return [(crc32(_encode_sorted(field)) & 0xFFFF).to_bytes(2) for field in fields]


def texts_in(value: Any) -> list[str]:
    """Every string and number of a value, at any depth, as text."""
    if isinstance(value, dict | list):
        members = value.values() if isinstance(value, dict) else value
        return [text for it in members for text in texts_in(it)]
    return [] if value is None or isinstance(value, bool) else [str(value)]
