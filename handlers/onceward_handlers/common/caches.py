"""Telling a cache's copy from a fresh answer, since a cache may ignore `no-cache`."""

import math
import re
import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz

_STATUS_HEADER = re.compile(r"(.*-)?cache(-status)?")
_HIT = re.compile(r"\b(hit|stale|updating)\b", re.IGNORECASE)
_ASSET = re.compile(r"image/|font/|text/css|\w+/(x-)?(javascript|font|wasm)", re.IGNORECASE)


class Cached(Exception):
    """The answer is older than the request for it, so it may lack what was written since."""

    def __init__(self, sign: str) -> None:
        super().__init__(f"a cache answered with an old copy ({sign}); exempt this URL from it")


def is_asset(headers: Mapping[str, str]) -> bool:
    """A page's images, fonts, styles and scripts are meant to be cached, and prove nothing."""
    return bool(_ASSET.match(headers.get("content-type", "")))


def refuse_old_copy(headers: Mapping[str, str], waited_s: float) -> None:
    if ages := re.findall(r"\d+", headers.get("age", "")):
        if max(map(float, ages)) > math.ceil(waited_s):
            raise Cached(f"Age: {headers['age']}")
        return
    for name, value in headers.items():  # nginx, for one, reports a hit and no age.
        if _STATUS_HEADER.fullmatch(name) and _HIT.search(value):
            raise Cached(f"{name}: {value}")


def lag_s(headers: Mapping[str, str]) -> float:
    """How far the answer's `Date` is behind our clock."""
    date = parsedate_tz(headers.get("date", ""))
    return max(time.time() - mktime_tz(date), 0) if date else 0
