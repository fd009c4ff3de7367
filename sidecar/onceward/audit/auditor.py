"""Checking published events and exports against each other, with no server."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from hashlib import sha256
from itertools import pairwise

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from onceward.audit import seals
from onceward.core import jsonvalue
from onceward.core.history import WITHHELD, Chained, canonical, keyed, next_hash
from onceward.core.states import TERMINAL
from onceward.errors import BadInput
from onceward.transport.cloudevents import parse_time
from onceward.transport.signing import Keyring

_DIGEST_DIGITS = 32


def fingerprint_of(link: Chained) -> str:
    """A digest of all that an entry says, wherever it stands, and then its `what`. One word."""
    digest = sha256(canonical(replace(link, n=0, hash="", text=None))).hexdigest()
    return digest[:_DIGEST_DIGITS] + "_".join(link.what.split())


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
        bare = canonical(replace(link, hash="", text=None))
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
    moved = {fingerprint for _, _, _, start, end in edits for fingerprint in copy[start:end]}
    for kind, start, end, copy_start, copy_end in edits:
        for n, fingerprint in enumerate(receipt[start:end], start + 1):
            altered = n - start <= copy_end - copy_start
            fate = (
                "is out of order"
                if fingerprint in moved
                else "was altered"
                if altered
                else "is missing"
            )
            yield f"entry {n} ({fingerprint[_DIGEST_DIGITS:]}) {fate}"
        if start < len(receipt) and (kind == "insert" or end < len(receipt)):
            for fingerprint in copy[copy_start + end - start : copy_end]:
                if fingerprint not in receipt:
                    what = fingerprint[_DIGEST_DIGITS:]
                    yield f"an entry ({what}) was inserted after entry {end}"


class Problem(Struct, frozen=True):
    place: str
    action: str
    problem: str


class _Line(Struct):
    """An event, which has a `type`, or a line of an export, which has a `kind`."""

    id: str = ""
    type: str = ""
    kind: str = ""
    time: str = ""
    data: Raw = Raw(b"null")
    sealedby: str = ""
    sealpath: str = ""
    seal: str = ""
    sha256: str = ""


class _Name(Struct):
    id: str
    state: str = ""


class _History(Struct):
    """What a receipt, a history event and an exported action have in common."""

    action: _Name
    links: list[Chained] = msgspec.field(name="history")
    state: str = ""
    entries: int = 0
    head: str = ""
    digest_key: str = ""
    receipt_id: str = ""
    erased: bool = False


class _Summary(Struct, gc=False):
    """What is kept of a history, to compare it with the others of its action."""

    place: str
    state: str
    fingerprints: str
    """Those of its entries, with spaces between: one string takes far less memory."""
    hashes: str
    """Those of its entries, end to end. A receipt keeps only the last."""
    entries: int = 0


class Auditor:
    """Give it every file with `read`, and then call `finish`."""

    def __init__(self, keyring: Keyring | None) -> None:
        self._keyring = keyring
        self._last_seal: tuple[object, ...] = ()
        self._receipt_digests: dict[str, bytes] = {}
        self._receipts: dict[str, _Summary] = {}
        self._copies: list[tuple[str, _Summary]] = []
        self._relayed: dict[str, _Summary] = {}
        self._erased: dict[str, _Summary] = {}
        self._later_parts: defaultdict[str, dict[int, tuple[str, _History]]] = defaultdict(dict)
        self.checked: Counter[str] = Counter()
        self.first_unchecked = ""
        """The place of the first signature that went unchecked for want of a keyring."""

    def read(self, name: str, lines: Iterable[bytes]) -> Iterator[Problem]:
        export = None
        for number, raw in enumerate(lines, 1):
            if not (raw := raw.strip()):
                continue
            place = f"{name}, line {number}"
            try:
                line = msgspec.json.decode(raw, type=_Line)
                if line.kind == "start" and export is None:
                    export = sha256()
                elif line.kind == "end":
                    if export is None or export.hexdigest() != line.sha256:
                        yield Problem(place, "", "lines of this export were altered or removed")
                    export = None
                elif line.kind and export is None:
                    yield Problem(place, "", "it is from an export, but outside its start and end")
                yield from self._line(place, raw, line)
            except (msgspec.DecodeError, ValueError, RecursionError, BadInput) as error:
                yield Problem(place, "", f"it is no event of Onceward, nor from an export: {error}")
            if export:
                export.update(raw + b"\n")
        if export:
            yield Problem(name, "", "the export is cut short: it has no last line")

    def _line(self, place: str, raw: bytes, line: _Line) -> Iterator[Problem]:
        run, found = "", []
        if line.kind == "action":
            history = msgspec.json.decode(raw, type=_History)
            run = _run_of(history, history.receipt_id)
            found = self._exported(place, run, history)
        elif line.type in ("onceward.receipt", "onceward.history"):
            history = msgspec.json.decode(line.data, type=_History)
            run = _run_of(history, line.id)
            check = self._receipt if line.type == "onceward.receipt" else self._part
            found = check(place, run, history)
        elif not line.kind and line.type != "onceward.state":
            raise ValueError("its type is not known")
        if self._keyring is None and (line.seal or line.sealedby):
            self.first_unchecked = self.first_unchecked or place
        if (line.type or line.kind == "end") and (fault := self._signature_fault(raw, line)):
            found.append(fault)
        if line.type == "onceward.receipt" and not found:
            digest = sha256(_compact(bytes(line.data))).digest()[:16]
            if self._receipt_digests.setdefault(run, digest) != digest:
                found.append(f"it has another receipt in {self._receipts[run].place}")
        for problem in found:
            yield Problem(place, _action_of(run), problem)

    def _receipt(self, place: str, run: str, history: _History) -> list[str]:
        self.checked["receipts"] += 1
        links, found = history.links, []
        if links:
            found = self._breaks(history, 1, history.entries, history.action.id)
            if not found and (len(links), links[-1].hash) != (history.entries, history.head):
                found.append("its history is not the one that its head names")
            if not found and history.state not in [it.what for it in links if it.what in TERMINAL]:
                found.append(f"it says {history.state}, and its history does not")
        if not found:
            copy = _Summary(
                place, history.state, _fingerprints(history), history.head, history.entries
            )
            self._receipts.setdefault(run, copy)
        return found

    def _exported(self, place: str, run: str, history: _History) -> list[str]:
        self.checked["actions"] += 1
        found = self._breaks(history, 1, history.entries, history.action.id)
        if not found:
            copy = _Summary(place, history.action.state, _fingerprints(history), _hashes(history))
            self._copies.append((run, copy))
            if history.erased:
                self._erased[run] = copy
        return found

    def _part(self, place: str, run: str, history: _History) -> list[str]:
        self.checked["histories"] += 1
        first = min((link.n for link in history.links), default=1)
        if first > 1:
            other, known = self._later_parts[run].setdefault(first, (place, history))
            return [] if known.links == history.links else [_differ(first, other)]
        if found := self._breaks(history, 1, 1, history.action.id):
            return found
        copy = self._relayed.setdefault(
            run, _Summary(place, "", _fingerprints(history), _hashes(history))
        )
        return [] if copy.hashes == _hashes(history) else [_differ(1, copy.place)]

    def _breaks(self, history: _History, first: int, last: int, previous: str) -> list[str]:
        self.checked["entries"] += len(history.links)
        secret = bytes.fromhex(history.digest_key)
        return list(breaks_in(history.links, first, last, previous, secret))

    def _signature_fault(self, raw: bytes, line: _Line) -> str:
        if self._keyring is None:
            return ""
        if not line.seal:
            return "it is not signed"
        fault = self._check_seal(self._keyring, raw, line)
        if fault and (compact := _compact(raw)) != raw:  # A tool may have respelled the JSON.
            fault = self._check_seal(self._keyring, compact, line)
        self.checked["signatures"] += not fault
        return fault and f"its signature fails: {fault}"

    def _check_seal(self, keyring: Keyring, raw: bytes, line: _Line) -> str:
        message = seals.signed_message(raw, line.sealedby, line.sealpath)
        if message is None:
            return "the seal was altered"
        seal = line.seal, message, line.time
        if seal == self._last_seal:  # The events of one batch mostly lie together.
            return ""
        fault = keyring.fault_in(
            line.sealedby, line.seal, message, "receipts", parse_time(line.time)
        )
        self._last_seal = () if fault else seal
        return fault

    def finish(self) -> Iterator[Problem]:
        for run, parts in self._later_parts.items():
            yield from self._join(run, parts)
        for run, copy in (*self._copies, *self._relayed.items()):
            receipt = self._receipts.get(run)
            if receipt is None:
                self.checked["without_receipt"] += 1
                continue
            for problem in _disagreements(receipt, copy):
                told = f"{problem}, by the receipt in {receipt.place}"
                yield Problem(copy.place, _action_of(run), told)

    def _join(self, run: str, parts: dict[int, tuple[str, _History]]) -> Iterator[Problem]:
        copy = self._relayed.get(run)
        if copy is None and run in self._erased:  # An erasure took the start out of the outbox.
            copy = msgspec.structs.replace(self._erased[run])
        for first, (place, history) in sorted(parts.items()):
            known = len(copy.hashes) // 32 if copy else 0
            if copy is None or first > known + 1:
                found = [missing(known + 1, first - 1)]
            else:
                previous = copy.hashes[32 * (first - 2) : 32 * (first - 1)]
                found = self._breaks(history, first, first, previous)
                copy.fingerprints = " ".join(
                    [*copy.fingerprints.split()[: first - 1], _fingerprints(history)]
                )
                copy.hashes = copy.hashes[: 32 * (first - 1)] + _hashes(history)
            if found:
                self._relayed.pop(run, None)
                yield from (Problem(place, _action_of(run), problem) for problem in found)
                return


def _run_of(history: _History, event_id: str) -> str:
    """What histories are grouped by. After retention, a low-consequence id can run again."""
    run = event_id.partition("-")[0]
    return run if _action_of(run) == history.action.id else history.action.id


def _action_of(run: str) -> str:
    return run.partition(".")[0]


def _disagreements(receipt: _Summary, copy: _Summary) -> Iterator[str]:
    ended = not copy.state or copy.state in TERMINAL
    if receipt.fingerprints:
        yield from differences(receipt.fingerprints.split(), copy.fingerprints.split(), ended=ended)
    elif ended and not copy.hashes[: 32 * receipt.entries].endswith(receipt.hashes):
        yield f"its first {receipt.entries} entries are not as they were"
    if copy.state in TERMINAL and copy.state != receipt.state:
        yield f"it ended as {receipt.state}, not as {copy.state}"


def _differ(first: int, other: str) -> str:
    return f"its entries from {first} on differ from those in {other}"


def _fingerprints(history: _History) -> str:
    return " ".join([fingerprint_of(link) for link in history.links])


def _hashes(history: _History) -> str:
    return "".join([link.hash for link in history.links])


def _compact(raw: bytes) -> bytes:
    return jsonvalue.dumps(jsonvalue.loads(raw, max_depth=jsonvalue.MAX_DEPTH + 8, keep_scale=True))
