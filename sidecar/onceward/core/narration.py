"""History entries in plain words."""

from collections.abc import Callable
from typing import Any

from onceward.core.history import WITHHELD, Entry
from onceward.core.text import iso

Detail = dict[str, Any]

_REPLIES = {
    "applied": "was applied",
    "ambiguous": "ended without proof either way",
    "accepted": "was accepted, and its outcome is awaited",
    "refused": "was not applied",
    "rejected": "was rejected",
}
_MOVES = {
    "pending": "Back in line",
    "awaiting_approval": "Waiting for an approval",
    "quarantined": "Quarantined",
    "reconciling": "Reconciling an open effect",
    "unknown": "The outcome is unknown",
}


def narrate(entry: Entry) -> str:
    """One sentence. An entry of a kind that is not known here is shown as it is."""
    detail, who = entry.detail, entry.who or "the sidecar"
    try:
        text = _SENTENCES[entry.what](detail, who)
    except KeyError:
        opening = _MOVES.get(entry.what) or entry.what.replace("_", " ").capitalize()
        shown = [name for name in detail if name not in ("reason", WITHHELD)]
        rest = ", ".join(f"{name} {detail[name]}" for name in shown)
        text = opening + (f" ({rest})" if rest else "")
    reason = detail.get("reason")
    return f"{text}: {str(reason).rstrip('.')}." if reason else f"{text.rstrip('.')}."


def _admitted(it: Detail, who: str) -> str:
    if "compensates" in it:
        return f"Created to undo the step {it['step']} of {it['compensates']}"
    if it.get("early"):
        return f"Named by {who} before it had arrived"
    if it["via"] == "gate" and who == "the sidecar":
        return f"Created as a repair, first asked for by {it['event']}"
    return f"Admitted from {who} (event {it['event']}, via {it['via']})"


def _lookup(it: Detail, _who: str) -> str:
    opening = f"A lookup of {it['step']}"
    if "error" in it:
        return f"{opening} failed, which proves nothing: {it['error']}"
    if it["matches"]:
        return f"{opening} found {it['matches']} {'match' if it['matches'] == 1 else 'matches'}"
    proof = "so it was not applied" if it["conclusive"] else "which settles nothing"
    return f"{opening} found no match, {proof}"


def _callback(it: Detail, who: str) -> str:
    about = f"send {it['send']} of {it['step']}" if it["send"] else it["step"]
    ignored = "" if it["counts"] else ", but it names no send and so does not count"
    return f"A callback from {who} says that {about} was {_spaced(it['outcome'])}{ignored}"


def _resolved(it: Detail, who: str) -> str:
    if "matches" in it:
        return f"{who} found {it['matches']} of {it['step']} in the provider's export: {it['why']}"
    if it.get("corrects"):
        return f"{who} corrected the result of {it['step']}: {it['why']}"
    return f"{who} decided {_spaced(it['finding'])}: {it['why']}"


def _verification(it: Detail, _who: str) -> str:
    opening = f"Verification {it['verification']} of {_incident(it)}"
    if it["passed"]:
        return f"{opening} passed ({', '.join(found['aspect'] for found in it['findings'])})"
    failed = [f"{f['aspect']} ({f['detail']})" for f in it["findings"] if not f["passed"]]
    return f"{opening} failed on {', '.join(failed)}"


def _released(it: Detail, _who: str) -> str:
    grounds = [f"verification {number}" for number in it.get("verifications", ())]
    grounds += [f"approval {digest}" for digest in it["approvals"]]
    grounds += [f"an override of {dependency}" for dependency in it.get("waives", ())]
    basis = f", on {' and '.join(grounds)}" if grounds else ""
    return (
        f"Release {it['release']} of {it['step']} was issued by {it['authority']} for version "
        f"{it['version']}{basis}, valid until {iso(it['expires_ms'])}"
    )


def _repair(it: Detail, _who: str) -> str:
    attempt = f" (attempt {it['attempt']})" if it["attempt"] else ""
    return f"The repair {it['repair']} of {_incident(it)} is now {it['state']}{attempt}"


def _incident(it: Detail) -> str:
    generation = f", generation {it['generation']}" if it["generation"] else ""
    return f"{it['dependency']} (incident {it['incident']}{generation})"


def _spaced(word: str) -> str:
    return word.replace("_", " ")


_SENTENCES: dict[str, Callable[[Detail, str], str]] = {
    "admitted": _admitted,
    "imported": lambda _, who: f"Imported by {who}, as done before Onceward",
    "delivered": lambda it, who: (
        f"Delivered again from {who} (event {it['event']}, via {it['via']}): {it['answer']}"
    ),
    "replaced": lambda it, who: f"Version {it['version']} from {who} replaced the payload",
    "belief": lambda it, who: f"{who} claims, without proof: {it['claim']}",
    "running": lambda it, _: f"Attempt {it['attempt']} began",
    "lease_lost": lambda it, _: f"The worker of attempt {it['attempt']} lost its lease",
    "postponed": lambda it, _: f"A send to {it['provider']} was put off ({it['cause']})",
    "over_budget": lambda it, _: f"The step {it['step']} was not sent",
    "remembered": lambda it, _: f"Remembered {', '.join(it['names'])}",
    "intent": lambda it, _: (
        f"Send {it['send']} of {it['step']} was recorded, and may start"
        + (f" under release {it['release']}" if "release" in it else "")
    ),
    "reply": lambda it, _: (
        f"Send {it['send']} of {it['step']} {_REPLIES[it['outcome']]}"
        + (f" (reported late: {it['late']})" if "late" in it else "")
    ),
    "work_ended": lambda it, _: f"What send {it['send']} of {it['step']} left running has ended",
    "lookup": _lookup,
    "poll": lambda it, _: (
        f"A poll of {it['step']} failed, which proves nothing: {it['error']}"
        if "error" in it
        else f"A poll says that send {it['send']} of {it['step']} was {_spaced(it['outcome'])}"
    ),
    "audit_abandoned": lambda it, _: (
        f"The look for a late send of {it['step']} was given up: {it['error']}"
    ),
    "callback": _callback,
    "resolved": _resolved,
    "retried": lambda it, who: f"{who} retried it: {it['why']}",
    "stop": lambda it, who: f"Nothing more is sent; by {who} it is to be {it['asked']}",
    "stop_ignored": lambda it, who: f"{who} asked for it to be {it['asked']}, too late",
    "recovered": lambda it, _: f"Restored from the journal, in epoch {it['epoch']}",
    "erased": lambda it, who: f"{who} erased its content: {it['grounds']}",
    "alarm": lambda it, _: f"Alarm ({_spaced(it['code'])})",
    "acknowledged": lambda it, who: f"{who} acknowledged {', '.join(it['alarms'])}: {it['why']}",
    "approval_requested": lambda it, _: (
        f"Approval {it['digest']} was requested for version {it['version']}, "
        f"until {iso(it['expires_ms'])}"
    ),
    "approved": lambda it, who: f"{who} gave approval {it['digest']}: {it['why']}",
    "denied": lambda it, who: f"{who} denied approval {it['digest']}: {it['why']}",
    "held": lambda it, _: f"Held on {_incident(it)}, as observed by the {it['observer']}",
    "repair": _repair,
    "verification": _verification,
    "released": _released,
    "release_consumed": lambda it, _: f"Release {it['release']} was consumed",
    "release_voided": lambda it, _: f"Release {it['release']} was voided",
}
