"""The part of a record that the store itself reads and advances."""

from msgspec import Struct


class Stamp(Struct, frozen=True, array_like=True, gc=False):
    """Where a record stands in the store. Version 0 means that it was never stored."""

    epoch: int = 0
    """Rises when a store that lost data is recovered."""
    version: int = 0
    """Rises with every commit, claim and promotion. A renewal leaves it alone."""
    fence: int = 0
    """Rises whenever a lease is granted or revoked. (epoch, fence) names one attempt."""
    lease_until_ms: int = 0
    """On the store's clock; 0 when nobody holds a lease."""
    turn: int = 0
    """The place in its scope's queue; 0 for an action that is not ordered."""
    waiting: bool = False
    """True while an earlier action of its queue has not ended."""
