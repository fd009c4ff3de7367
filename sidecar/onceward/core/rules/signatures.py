"""A signed control event, or a person's decision, counts once (R14)."""

from onceward.errors import BadInput

Taken = tuple[tuple[str, str], ...]

DECISION = "decision"
"""Stands for the delivery where the nonce is the digest of a decision."""
_KEPT = 200


def take_once(taken: Taken, nonce: str, via: str) -> Taken | None:
    """Add a signature to those taken. None means that this very delivery was already taken."""
    for seen, seen_via in taken:
        if seen == nonce:
            if seen_via == via:
                return None
            raise BadInput("unauthorized", f"replayed: this signed event was taken at {seen_via}")
    return (*taken[-_KEPT:], (nonce, via))
