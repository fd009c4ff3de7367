"""Times as people and events spell them."""

from functools import lru_cache
from time import gmtime, strftime


@lru_cache(maxsize=1024)  # The actions of one commit share their times.
def iso(at_ms: int) -> str:
    """RFC 3339 in UTC, to the millisecond."""
    second = strftime("%Y-%m-%dT%H:%M:%S", gmtime(at_ms // 1000))
    return f"{second.zfill(19)}.{at_ms % 1000:03}Z"  # Not every system pads the year.
