"""Times as people and events spell them."""

from functools import lru_cache
from time import gmtime, strftime


def iso(at_ms: int) -> str:
    """RFC 3339 in UTC, to the millisecond."""
    return f"{_second(at_ms // 1000)}.{at_ms % 1000:03}Z"


@lru_cache(maxsize=64)
def _second(at: int) -> str:
    return strftime("%Y-%m-%dT%H:%M:%S", gmtime(at))
