"""What only a simulation can see: every write at the moment that the store takes it.

The checker judges what was published. This adds the promises that need to know what was true at
the time, and counts the rare branches.
"""

import json
import re

from onceward.core.change import due_at
from onceward.core.history import history_of
from onceward.core.incidents import fact_name, read_dependency
from onceward.core.stamp import Stamp
from onceward.store.protocol import Stored, Verdict
from onceward.store.records import unpack
from onceward.transport.message import DeadLetter
from tests.sim.links import at_once
from tests.support import checker

_BUG = re.compile(r"\b(?!Timeout|Cancelled)\w+Error\b|ForbiddenMove")
_CONSTRAINTS = (Verdict.TERMINAL, Verdict.SECOND_RECEIPT, Verdict.SECOND_RELEASE)
_UNACCOUNTED = object()
_OF_A_STOP = ("stop", "stop_ignored", "recovered")
_TELLING = {
    "delivered": "answer",
    "reply": "outcome",
    "callback": "outcome",
    "resolved": "finding",
    "postponed": "cause",
    "stop": "asked",
    "held": "observer",
    "verification": "passed",
    "lookup": "conclusive",
}


def _is_only_a_stop(record):
    """It is no action: nothing was ever delivered to it, and it has been in no state."""
    if record.type != "low" or record.payload:
        return False
    return all(it.what in _OF_A_STOP or it.detail.get("early") for it in history_of(record))


class Watch:
    def __init__(self, world):
        self._world = world
        self.records = {}
        """The last that was stored of each action, also after its retention."""
        self.histories = {}
        self.granted = set()
        """The (action id, version) that an approver saw and approved."""
        self._submitted = []
        self._stopped = set()
        self._retired = set()

    def stamp_of(self, key):
        (stored,) = at_once(self._world.store.load([key[8:]]))
        return stored.stamp if stored else Stamp()

    def unrested(self):
        return any(
            it.due_ms is not None or not (it.terminal or it.state in checker.OWNED)
            for it in self.records.values()
            if not self._queued(it)
        )

    def _queued(self, record):
        """Whether it waits for an action that needs an operator.

        That is its repair, one that it supersedes, or one that is ahead in its scope.
        """
        if record.state == "quarantined":
            awaited = [self.records.get(it.repair_id) for it in record.quarantine.holds if it.owner]
        else:
            awaited = self._ahead_of(record) if record.ordered and not record.terminal else []
        if record.state == "pending" and record.wait:
            awaited += [it for it in self._predecessors(record) if it.open_step or it.applied]
        return any(it and (it.state in checker.OWNED or self._queued(it)) for it in awaited)

    def _predecessors(self, record):
        """The unfinished actions that it supersedes, also by way of others."""
        for how, id in record.links:
            if how == "supersedes" and (old := self.records.get(id)):
                yield from [] if old.terminal else [old]
                yield from self._predecessors(old)

    def _ahead_of(self, record):
        return [
            it
            for it in self.records.values()
            if it.ordered and not it.terminal and it.stamp.turn < record.stamp.turn
        ]

    def committed(self, pod, writes, outcomes):
        for write, outcome in zip(writes, outcomes, strict=True):
            if outcome.verdict is Verdict.OK:
                self._stored(pod, write, outcome.stamp)
                for child in write.children:
                    if child.id not in self.records:
                        self._stored(pod, child, Stamp())
            elif outcome.current and outcome.current.tombstone:
                self._world.reach("guard failed: tombstone")
            elif outcome.verdict in _CONSTRAINTS:
                self._world.violate("constraint_refused", write.id, outcome.verdict)
            else:
                self._world.reach(f"guard failed: {outcome.verdict}")

    def _stored(self, pod, write, stamp):
        world, id = self._world, write.id
        before = self.records.get(id)
        if write.retire:
            self._retired.add(id)
            world.reach(f"retired: {write.retire.name.lower()}")
            world.say(pod.name, f"[{before.key}] is retired")
            return
        record = unpack(Stored(id, stamp, write.body, parts=write.parts))
        if _is_only_a_stop(record):
            world.reach("a stop for a deleted action" if before else "a stop waits for its action")
            world.say(pod.name, f"[{record.key}] is not known, and its stop is remembered")
            if write.events or write.due_ms is not None or (before and id not in self._retired):
                world.violate("false_stop", id, "a stop for no known action did more than wait")
            return
        self.records[id], record.due_ms = record, write.due_ms
        if before and not record.history.startswith(before.history):
            world.violate("history_rewritten", id, "an entry was changed or dropped")
        entries = self.histories[id] = history_of(record)
        state = before.state if before else "pending"
        for entry in entries[before.entries if before else 0 :]:
            what, detail = entry.what, entry.detail
            world.say(pod.name, f"[{record.key}] {what}", entry.who, detail)
            if what in checker.STATES:
                world.reach(f"{state} -> {what}")
                state = what
            elif what in _TELLING:
                world.reach(f"{what}: {detail.get(_TELLING[what])}")
            else:
                world.reach(what)
            if "late" in detail:
                world.reach("a reply came after its lease")
            if what == "intent":
                self._intended(record, detail)
            elif what == "alarm" and detail["code"] in ("duplicate", "contradiction"):
                world.violate("alarm", id, detail["reason"])
            if _BUG.search(detail.get("reason") or detail.get("error") or ""):
                world.violate("unexpected_error", id, str(detail))
            world.faults.moment(pod, what)

    def recovered(self):
        """What the journal did not have never happened, so begin again from what was restored."""
        world, ids = self._world, list(self.records)
        world.say("store", "is open")
        for id, stored in zip(ids, at_once(world.store.load(ids)), strict=True):
            if stored and not (stored.tombstone or _is_only_a_stop(unpack(stored))):
                record, lost = unpack(stored), self.records[id]
                if lost.terminal and not record.terminal:
                    world.reach("an ending was lost with the store")
                if sum(len(it.sends) for it in record.steps) < sum(
                    len(it.sends) for it in lost.steps
                ):
                    world.reach("an intent was lost with the store")
                record.due_ms = due_at(record)
                self.records[id], self.histories[id] = record, history_of(record)
            elif id not in self._retired:
                del self.records[id], self.histories[id]

    def _intended(self, record, detail):
        world = self._world
        now_ms, slack_ms = world.now_ms(), world.policy.max_skew_ms
        if detail["send"] > 1:
            world.reach("sent again")
        if record.kind != "action":
            world.reach(f"sent for a {record.kind}")
            return
        faults = {
            "after its cancel or successor was acknowledged": record.id in self._stopped,
            "before its notbefore": now_ms < record.not_before_ms,
            "after its expirytime": 0 < record.expires_ms < now_ms - slack_ms,
            "without an approval of this version": b'"approval":true' in record.payload
            and (record.id, record.version) not in self.granted,
            "out of its turn": record.ordered and self._ahead_of(record),
            "during an incident that its release predates": record.type == "gated"
            and self._ignores_incident(record),
        }
        for why in filter(faults.get, faults):
            world.violate("forbidden_send", record.id, why)

    def _ignores_incident(self, record):
        (fact,) = at_once(self._world.store.facts(0, [fact_name("crm")]))
        crm = read_dependency("crm", fact.value)
        released = [it.detail for it in self.histories[record.id] if it.what == "released"]
        if not released or released[-1]["generations"] != {"crm": crm.generation}:
            return True
        grounds = released[-1].get("verifications") or released[-1].get("waives")
        return any(it.open for it in crm.incidents.values()) and not grounds

    def sending(self, key, number):
        intents = [it.detail for it in self.histories.get(key[8:], ()) if it.what == "intent"]
        started = self._world.provider.sends
        if len(intents) < sum(it[8:] == key[8:] for it in started):
            self._world.violate("send_without_intent", key, f"send {number} is not in the store")

    def acknowledged(self, event, taken=_UNACCOUNTED):
        """The event's offset is committed, so it will not come again."""
        world, data = self._world, event.data
        if taken is _UNACCOUNTED:
            world.violate("lost_event", event.id, "its offset is committed, and it is nowhere")
        elif isinstance(taken, DeadLetter):
            if not any(letter.message == taken.message for letter in world.dead):
                world.violate("lost_event", event.id, "it was refused, and is no dead letter")
        elif event.type == "onceward.cancel":
            self._stopped.add(world.id_of(data["type"], data["key"]))
        elif not event.type.startswith("onceward."):
            self._submitted.append((event.type, data["key"], data, taken.answer))
            if "supersedes" in event.attributes and taken.answer != "stale":
                self._stopped.add(world.id_of(event.type, event.attributes["supersedes"]))

    def verdict(self):
        world = self._world
        queued = {it.id: it.key for it in self.records.values() if self._queued(it)}
        found = checker.check(
            ledger=world.provider.ledger,
            outbox=world.outbox,
            submitted=[key for _, key, _, _ in self._submitted if key not in queued.values()],
            histories={
                id: [(it.at_ms, it.what, it.who, it.where, it.detail) for it in entries]
                for id, entries in self.histories.items()
            },
            states={id: record.state.value for id, record in self.records.items()},
            gated=["gated"],
            queued=queued,
        )
        for id, record in self.records.items():
            found += [checker.Violation(name, id, why) for name, why in self._outcome(record)]
        return found

    def _outcome(self, record):
        provider = self._world.provider
        lines = [it for it in provider.ledger if it["key"][8:] == record.id]
        if step := record.state == "unknown" and not record.diverged and record.open_step:
            failed = any(key[8:] == record.id for key in provider.failed_lookups)
            spent_ms = step.sends[-1].deadline_ms + self._world.policy.reconcile_budget_ms
            excused = failed or record.since_ms > spent_ms
            if step.terms.lookup and step.terms.proves_absence and not excused:
                yield "needless_unknown", f"a lookup could settle it: {record.reason}"
        if record.diverged and not any(pod.release for pod in self._world.pods):
            yield "needless_unknown", f"no deploy changed its handler: {record.reason}"
        if record.kind != "action":
            return
        sent = [(job, answer) for _, key, job, answer in self._submitted if key == record.key]
        for line in lines:
            if line["version"] != record.version:
                yield "stale_request", f"version {line['version']} was applied, and replaced"
            for job, _ in sent:
                same = job.get("version", 0) == line["version"]
                if same and job.get("variant", 0) != line["variant"]:
                    yield "hidden_conflict", "one payload was acknowledged, and another applied"
        if len({line["draft"] for line in lines} - {"changed"}) > 1:
            yield "forgotten_value", "two steps saw different remembered values"
        if record.state == "succeeded" and sent:
            results = [it["result"] for it in sorted(lines, key=lambda it: it["purpose"])]
            if len(lines) != len(sent[0][0]["steps"]) or json.loads(record.result) != results:
                yield "false_receipt", f"it succeeded with {record.result}, and did {results}"
        yield from self._compensation(record, lines)

    def _compensation(self, record, lines):
        undone = {it.get("undoes") for it in self._world.provider.ledger}
        children = [self.records.get(id) for how, id in record.links if how == "compensation"]
        receipt = self._world.receipts.get(record.id)
        settled = receipt and all(effect["state"] != "open" for effect in receipt["effects"])
        owed = settled and record.state != "succeeded"
        if owed and len([it for it in children if it]) != len(lines):
            yield "missing_compensation", f"it is {record.state}, with {len(lines)} effects"
        if not owed and any(line["result"]["line"] in undone for line in lines):
            yield "wrong_compensation", f"an effect was undone although it is {record.state}"
