"""The judge of every safety test. It reads plain data and shares no code with the sidecar.

    assert check(ledger=provider.ledger(), outbox=events, submitted=keys) == []

All that it knows of the sidecar is public: the shape of outbox events and history entries, and
that an external key ends in its action's id.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

ENDINGS = {"succeeded", "failed", "canceled", "superseded", "expired", "unverifiable"}
OWNED = {"unknown", "stalled"}
"""The states in which an action may rest without an ending, since an operator moves it on."""
STATES = ENDINGS | OWNED | {"pending", "awaiting_approval", "quarantined", "running", "reconciling"}
_ENTRY_FIELDS = ("at_ms", "what", "who", "where", "detail")
_ID_CHARS = 24


class Violation(NamedTuple):
    name: str
    subject: str
    detail: str

    def __str__(self) -> str:
        return f"{self.name}: {self.subject}: {self.detail}"


def check(
    *,
    ledger: Iterable[str | Mapping[str, Any]],
    outbox: Iterable[bytes | str | Mapping[str, Any]],
    submitted: Iterable[str | tuple[str, str, str]] = (),
    histories: Mapping[str, Sequence[Any]] | None = None,
    states: Mapping[str, str] | None = None,
    gated: Collection[str] = (),
    queued: Collection[str] = (),
    settled: bool = True,
    lost_data: bool = False,
) -> list[Violation]:
    """Every way in which a run broke the guarantees.

    Args:
        ledger: One item for each effect that the provider applied: its external key, or a dict
            with `key` and optionally `purpose` (what it was for, such as "charge order 7", which
            shows a duplicate under a new key) and `result` (what the receipt must report).
        outbox: The published events in order, repeats included, as JSON or parsed.
        submitted: The actions that were sent: logical keys, or (type, scope, key).
        histories: By action id, entries as dicts or as [at_ms, what, who, where, detail].
        states: By action id, the state in the store at the end.
        gated: The types of which every send needs a release.
        queued: The ids of actions that wait for one that is `unknown` or `stalled`.
        settled: Faults have stopped and the outbox is drained, so every action must have ended
            or be `unknown` or `stalled` with an owner.
        lost_data: Redis lost writes, and with them perhaps a notice that was not yet journaled.
    """
    lines = [{"key": line} if isinstance(line, str) else line for line in ledger]
    events = [it if isinstance(it, Mapping) else json.loads(it) for it in outbox]
    events = [it for it in events if it["type"] in ("onceward.receipt", "onceward.state")]
    found = [*_duplicates(lines), *_republished(events)]

    told: dict[str, list[Mapping[str, Any]]] = defaultdict(list)
    for event in {event["id"]: event for event in events}.values():
        told[event["data"]["action"]["id"]].append(event)
    applied: dict[str, list[Mapping[str, Any]]] = defaultdict(list)
    for line in lines:
        applied[line["key"][-_ID_CHARS:]].append(line)
    names = {id: its[0]["data"]["action"] for id, its in told.items()}
    found += _identities(names.values(), submitted if settled else ())

    histories, states = histories or {}, states or {}
    for id in sorted({*told, *applied, *histories, *states}):
        receipts = [it["data"] for it in told[id] if it["type"] == "onceward.receipt"]
        receipt = receipts[0] if receipts else None
        faults = list(_finality(told[id], states.get(id)))
        if receipt:
            faults += _agreement(receipt, applied[id])
        elif settled and id not in queued:
            faults += _progress(told[id], states.get(id))
        if id in histories:
            entries = [_entry(it) for it in histories[id]]
            faults += _completeness(entries, receipt, states.get(id), applied[id])
            faults += _releases(entries, id in names and names[id]["type"] in gated)
            faults += _stalls(entries, told[id], settled, lost_data)
        found += [Violation(name, id, detail) for name, detail in faults]
    return found


Faults = Iterator[tuple[str, str]]


def _duplicates(lines: Sequence[Mapping[str, Any]]) -> Iterator[Violation]:
    for key, count in Counter(line["key"] for line in lines).items():
        if count > 1:
            yield Violation("duplicate_effect", key, f"the provider applied it {count} times")
    keys = defaultdict(set)
    for line in lines:
        if line.get("purpose"):
            keys[line["purpose"]].add(line["key"])
    for purpose, its in keys.items():
        if len(its) > 1:
            yield Violation("duplicate_effect", purpose, f"applied under the keys {sorted(its)}")


def _republished(events: Sequence[Mapping[str, Any]]) -> Iterator[Violation]:
    first: dict[str, Mapping[str, Any]] = {}
    for event in events:
        if first.setdefault(event["id"], event) != event:
            name = "second_receipt" if event["type"] == "onceward.receipt" else "event_changed"
            yield Violation(name, event["id"], "it was published again with other content")


def _identities(
    names: Iterable[Mapping[str, Any]], submitted: Iterable[str | tuple[str, str, str]]
) -> Iterator[Violation]:
    actions = [it for it in names if it.get("kind", "action") == "action" and it["key"]]
    known = Counter((it["type"], it["scope"], it["key"]) for it in actions)
    for name, count in known.items():
        if count > 1:
            yield Violation("second_action", str(name), f"{count} actions share this key")
    keys = {key for _, _, key in known}
    for name in submitted:
        if name not in (keys if isinstance(name, str) else known):
            yield Violation("lost_action", str(name), "the outbox never mentions it")


def _finality(events: Sequence[Mapping[str, Any]], state: str | None) -> Faults:
    ending = None
    for event in events:
        now = event["data"]["state"]
        if event["type"] == "onceward.receipt":
            if ending:
                yield "second_receipt", f"{ending}, and then {now}"
            if now not in ENDINGS:
                yield "false_receipt", f"{now} is no ending"
            ending = ending or now
        elif ending and now != ending:
            yield "ending_changed", f"it ended as {ending}, and was then announced as {now}"
    if ending and state not in (None, ending):
        yield "ending_changed", f"its receipt says {ending}, and the store {state}"


def _agreement(receipt: Mapping[str, Any], lines: Sequence[Mapping[str, Any]]) -> Faults:
    state = receipt["state"]
    held = {line["key"]: line for line in reversed(lines)}
    effects = {effect["key"]: effect for effect in receipt["effects"]}
    for key in sorted(held.keys() - effects.keys()):
        yield "unreported_effect", f"the provider holds {key}, which the receipt leaves out"
    for key, effect in effects.items():
        said, line = effect["state"], held.get(key)
        if said == "open":
            if state != "unverifiable":
                yield "false_receipt", f"it is {state} while {effect['step']} is open"
        elif said == "not_applied":
            if line:
                yield "unreported_effect", f"the provider holds {key}, said to be not applied"
        elif line is None:
            yield "phantom_effect", f"{key} is said to be {said}, but the provider lacks it"
        elif "result" in line and effect["result"] != line["result"]:
            yield "wrong_result", f"{effect['result']}, where the provider has {line['result']}"
        elif said == "duplicate" and sum(it["key"] == key for it in lines) == 1:
            yield "phantom_effect", f"{key} is said to be duplicate, but the provider has one"
    some = any(effect["state"] in ("applied", "duplicate") for effect in effects.values())
    if receipt.get("partial", False) != (some and state != "succeeded"):
        yield "false_receipt", f"it is {state}, and `partial` does not fit its effects"


def _progress(events: Sequence[Mapping[str, Any]], state: str | None) -> Faults:
    last = events[-1]["data"] if events else None
    state = state or (last["state"] if last else None)
    if state is None:
        yield "unreported_effect", "the provider holds an effect of an action that nothing mentions"
    elif state in ENDINGS:
        yield "missing_receipt", f"it ended as {state}, and no receipt was published"
    elif state not in OWNED:
        yield "unfinished", f"it is still {state}"
    elif last is None or last["state"] != state:
        yield "unowned", f"it is {state}, and nobody was told"
    elif last["explanation"].get("owner") in (None, "", "nobody"):
        yield "unowned", f"it is {state}, and its explanation names no owner"


def _entry(entry: Any) -> Mapping[str, Any]:
    return entry if isinstance(entry, Mapping) else dict(zip(_ENTRY_FIELDS, entry, strict=True))


def _completeness(
    entries: Sequence[Mapping[str, Any]],
    receipt: Mapping[str, Any] | None,
    stored: str | None,
    lines: Sequence[Mapping[str, Any]],
) -> Faults:
    if not entries or entries[0]["what"] != "admitted":
        yield "incomplete_history", "it does not begin with the admission"
    state, stopped = "pending", False
    intents: Counter[str] = Counter()
    for entry in entries:
        what, detail = entry["what"], entry["detail"]
        if what in STATES:
            if state in ENDINGS:
                yield "ending_changed", f"its history goes from {state} to {what}"
            state = what
        elif what == "stop":
            stopped = True
        elif what == "intent":
            step = detail["step"]
            intents[step] += 1
            if detail["send"] != intents[step]:
                yield "incomplete_history", f"send {detail['send']} of {step} is out of sequence"
            if stopped or state != "running":
                when = "stopped" if stopped else state
                yield "forbidden_send", f"{step} was sent while the action was {when}"
    if stored not in (None, state) or (receipt and receipt["state"] != state):
        yield "incomplete_history", f"it leads to {state}, which is not where the action is"
    if receipt and {it["step"]: it["sends"] for it in receipt["effects"]} != dict(intents):
        yield "incomplete_history", "its intents are not the sends that the receipt counts"
    if len({line["key"] for line in lines}) > len(intents):
        yield "incomplete_history", "the provider holds an effect that has no intent"


def _stalls(
    entries: Sequence[Mapping[str, Any]],
    events: Sequence[Mapping[str, Any]],
    settled: bool,
    lost_data: bool,
) -> Faults:
    """A recovery repeats the notice of a stalled action, since the store may have lost it.

    For one that has ended by then it does not, since no notice may follow a receipt.
    """
    state, stalls, repeats, asked, recovered = "pending", 0, 0, False, False
    for what in (entry["what"] for entry in entries):
        if what in ("retried", "resolved", "replaced"):
            if what == "retried" and state != "stalled":
                yield "false_retry", f"it was retried while it was {state}"
            asked = True
        elif what == "recovered":
            repeats, recovered = repeats + (state == "stalled"), True
        elif what in STATES:
            if state == "stalled" and what == "pending" and not asked:
                yield "false_retry", "it went on although nobody had retried it"
            state, stalls, asked = what, stalls + (what == "stalled"), False
    notices = [it["data"] for it in events if it["type"] == "onceward.state"]
    told = sum(it["state"] == "stalled" and not it.get("alarm") for it in notices)
    may_be_lost = recovered or (lost_data and state in ENDINGS)
    if told > stalls + repeats or (settled and not may_be_lost and told < stalls):
        yield "miscounted_stall", f"it stalled {stalls} times, and that was announced {told} times"


def _releases(entries: Sequence[Mapping[str, Any]], always: bool) -> Faults:
    active = consumed = None
    version, asked = None, False
    held: set[tuple[str, str]] = set()
    passed: dict[int, tuple[str, str]] = {}
    approved: dict[str, str | None] = {}
    for entry in entries:
        what, detail = entry["what"], entry["detail"]
        if what == "replaced":
            version, asked, held, approved = detail["version"], False, set(), {}
        elif what == "held":
            held.add((detail["dependency"], detail["incident"]))
        elif what == "verification" and detail["passed"]:
            passed[detail["verification"]] = (detail["dependency"], detail["incident"])
        elif what == "approval_requested":
            asked = True
        elif what == "approved":
            approved[detail["digest"]] = None
        elif what == "released":
            if active:
                yield "second_release", f"{active['release']} was active at {detail['release']}"
            active = detail
            cleared = {passed.get(number) for number in detail.get("verifications", ())}
            if left := [it for it in held - cleared if it[0] not in detail.get("waives", ())]:
                yield "unverified_release", f"nothing cleared the holds {sorted(left)}"
        elif what in ("release_voided", "release_consumed"):
            if what == "release_consumed":
                consumed = active if active and active["release"] == detail["release"] else None
            active = None
        elif what == "intent":
            if always or held or asked or "release" in detail:
                if why := _invalid(consumed, entry, version, asked, approved):
                    yield "ungated_send", f"send {detail['send']} of {detail['step']}: {why}"
                elif consumed:
                    approved.update(dict.fromkeys(consumed["approvals"], detail["step"]))
            consumed, asked, held = None, False, set()


def _invalid(
    release: Mapping[str, Any] | None,
    intent: Mapping[str, Any],
    version: int | None,
    asked: bool,
    approved: Mapping[str, str | None],
) -> str:
    """Why a release does not allow a send. `approved` has the step that used each approval."""
    step = intent["detail"]["step"]
    if release is None or release["release"] != intent["detail"].get("release"):
        return "it consumed no release of its own"
    if intent["at_ms"] >= release["expires_ms"]:
        return "its release had expired"
    if release["step"] != step or version not in (None, release["version"]):
        return "its release was for another step or version"
    if asked and not release["approvals"]:
        return "its release has no approval"
    if any(approved.get(digest, "") not in (None, step) for digest in release["approvals"]):
        return "its approval was never given, or was used by another step"
    return ""
