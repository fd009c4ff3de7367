"""Finding the entries of a history that were altered, removed or moved."""

from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from hashlib import sha256
from itertools import pairwise

from msgspec.structs import replace

from onceward.core.history import WITHHELD, Chained, canonical, keyed, next_hash

_MARK_DIGITS = 32


def mark_of(link: Chained) -> str:
    """A digest of all that an entry says, wherever it stands, and then its `what`. One word."""
    digest = sha256(canonical(replace(link, n=0, hash="", text=None))).hexdigest()
    return digest[:_MARK_DIGITS] + "_".join(link.what.split())


def breaks_in(
    links: Sequence[Chained], first: int, last: int, previous: str, secret: bytes
) -> Iterator[str]:
    """What is wrong with a stretch of chain that follows the hash `previous`."""
    ordered = sorted(links, key=lambda link: link.n)
    for link, due in zip(links, ordered, strict=True):
        if link.n != due.n:
            yield f"entry {link.n} ({link.what}) is out of order"
    for one, other in pairwise([first - 1, *(link.n for link in ordered)]):
        if other <= one:
            yield f"entry {other} is there twice, or out of range"
        elif other > one + 1:
            yield missing(one + 1, other - 1)
    if (reached := ordered[-1].n if ordered else first - 1) < last:
        yield missing(reached + 1, last)

    # An altered hash must not cast doubt on the next entry too, so either of two hashes will do.
    before = {first: {previous}}
    for link in ordered:
        bare = replace(link, hash="", text=None)
        computed = {next_hash(it, bare) for it in before.get(link.n, ())}
        if computed and link.hash not in computed:
            yield f"entry {link.n} ({link.what}) was altered"
            before[link.n + 1] = {link.hash, min(computed)}
            continue
        before[link.n + 1] = {link.hash}
        shown = None if link.text is None else keyed(secret, canonical(link.text))
        if (secret or shown) and shown != link.detail.get(WITHHELD):
            yield f"the text of entry {link.n} ({link.what}) was altered"


def missing(first: int, last: int) -> str:
    return (
        f"entry {first} is missing" if first == last else f"entries {first} to {last} are missing"
    )


def differences(receipt: Sequence[str], copy: Sequence[str], *, ended: bool) -> Iterator[str]:
    """How a chain that is whole in itself departs from the one in the receipt.

    Later entries are no difference, and a copy from before the ending may stop early.
    """
    if copy[: len(receipt)] == receipt or (not ended and receipt[: len(copy)] == copy):
        return
    matcher = SequenceMatcher(None, receipt, copy, autojunk=False)
    edits = [it for it in matcher.get_opcodes() if it[0] != "equal"]
    strays = {mark for _, _, _, start, end in edits for mark in copy[start:end]}
    for kind, start, end, copy_start, copy_end in edits:
        for n, mark in enumerate(receipt[start:end], start + 1):
            altered = n - start <= copy_end - copy_start
            fate = (
                "is out of order" if mark in strays else "was altered" if altered else "is missing"
            )
            yield f"entry {n} ({mark[_MARK_DIGITS:]}) {fate}"
        if start < len(receipt) and (kind == "insert" or end < len(receipt)):
            for mark in copy[copy_start + end - start : copy_end]:
                if mark not in receipt:
                    yield f"an entry ({mark[_MARK_DIGITS:]}) was inserted after entry {end}"
