"""What only a simulation can see: every write at the moment that the store takes it.

The checker judges what was published. This adds the promises that need to know what was true at
the time, and counts the rare branches.
"""

import json
import math
import re
from collections import Counter, defaultdict

from onceward.core import breakers, pauses
from onceward.core.change import due_at
from onceward.core.history import history_of
from onceward.core.incidents import fact_name, read_dependency
from onceward.core.record import Stamp
from onceward.core.rules import endings, samples
from onceward.store.protocol import Stored, Verdict
from onceward.store.records import unpack
from onceward.transport.message import DeadLetter
from tests.sim import spending
from tests.sim.handlers import first_name, label_of
from tests.sim.links import at_once
from tests.sim.waiting import ahead_of, is_queued, predecessors
from tests.support import checker

_BUG = re.compile(r"\b(?!Timeout|Cancelled)\w+Error\b|ForbiddenMove")
_ODD_ANSWER = re.compile(r"TypeError: a (lookup|poll) returns")
_MAX_VERIFIED = 3
"""For one send. A pause or a limit can outlast a release, but a place in a queue must not."""
_MAX_POISONINGS = 15
"""Five are counted. Other faults can lose a count, or come between two."""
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
    "poll": "outcome",
}


def _is_only_a_stop(record):
    """It is no action: nothing was ever delivered to it, and it has been in no state."""
    if record.type != "low" or record.payload:
        return False
    return all(it.what in _OF_A_STOP or it.detail.get("early") for it in history_of(record))


def _name(record):
    """What the agent means by it, however the key was spelled."""
    return first_name(record.type), label_of(record.key)


def _was_retried(entries):
    return any(entry.what == "retried" for entry in entries)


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
        self._payloads = defaultdict(list)
        self._verified = Counter()
        self._poisonings = Counter()
        self._aliases = set()
        self._writers = {}
        self._reservations = set()
        self._intents = {}
        """By (action, step), the budgets of each step that has ever had an intent."""
        self._chains = {}
        """By id, what it was known to supersede when it was admitted. A link can come too late."""
        self._given_up = {}
        """By id, its last send as it became `unknown`. A late reply can move the deadline."""

    def stamp_of(self, key):
        (stored,) = at_once(self._world.store.load([key[8:]]))
        return stored.stamp if stored else Stamp()

    def unrested(self):
        return any(
            endings.owes_a_lookup(it)
            if it.terminal
            else it.due_ms is not None or it.state not in checker.OWNED
            for it in self.records.values()
            if not is_queued(it, self.records)
        )

    def committed(self, pod, writes, outcomes):
        new = [write.id for write in writes if write.id not in self.records]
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
        for record in filter(None, map(self.records.get, new)):
            self._chains[record.id] = {it.id for it in predecessors(record, self.records)}

    def _stored(self, pod, write, stamp):
        world, id = self._world, write.id
        before = self.records.get(id)
        if write.lane == "budget":
            self._balanced(pod, write)
            return
        if write.retire and id in self._aliases:
            self._aliases.remove(id)
            return
        if write.retire:
            self._retired.add(id)
            world.reach(f"retired: {write.retire.name.lower()}")
            world.say(pod.name, f"[{before.key}] is retired")
            return
        record = unpack(Stored(id, stamp, write.body, parts=write.parts))
        if record.alias_of:
            self._aliases.add(id)
            world.reach("an action was given an alias")
            world.say(pod.name, f"{id} is now an alias of {record.alias_of}")
            if write.events or write.due_ms is not None or (before and id not in self._retired):
                world.violate("false_alias", id, "an alias did more than point to its action")
            return
        if _is_only_a_stop(record):
            world.reach("a stop for a deleted action" if before else "a stop waits for its action")
            world.say(pod.name, f"[{record.key}] is not known, and its stop is remembered")
            if write.events or write.due_ms is not None or (before and id not in self._retired):
                world.violate("false_stop", id, "a stop for no known action did more than wait")
            return
        if not before and any(_name(it) == _name(record) for it in self.records.values()):
            world.violate("second_action", id, f"{record.key} is another spelling of a known key")
        self.records[id], record.due_ms = record, write.due_ms
        self._note_parts(pod, write)
        if before and not record.history.startswith(before.history):
            world.violate("history_rewritten", id, "an entry was changed or dropped")
        entries = self.histories[id] = history_of(record)
        state = before.state if before else "pending"
        news = entries[before.entries if before else 0 :]
        self._judge_ending(record, write, [entry.what for entry in news])
        if record.open_step and any(entry.what == "unknown" for entry in news):
            self._given_up[id] = record.open_step.sends[-1]
        for entry in news:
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
            if what == "intent" and not before:
                world.reach("an intent shared admission's commit")
            if what == "reply" and "late" in detail and "not confirmed" in detail.get("reason", ""):
                world.reach("an unconfirmed intent was taken back")
            if what == "intent":
                self._intended(record, detail)
                request = json.loads(record.step(detail["step"]).request or "{}")
                self._intents[id, detail["step"]] = "budgets" in request and request["budgets"]
            elif what == "over_budget":
                self._refused(record, detail["reason"])
            elif what == "released" and detail.get("verifications") and not world.faults.on:
                # A release is for one step, and pods of two deploys can name it differently.
                steps = [it.detail["step"] for it in entries if it.what == "released"][-2:]
                self._verified[id] = 1 + (self._verified[id] if len(set(steps)) == 1 else 0)
                if self._verified[id] > _MAX_VERIFIED:
                    world.violate("verified_again", id, "it is released, and never sent")
            elif what == "stop" and "lapsed" in detail["reason"] and _was_retried(entries):
                world.reach("a retry found that its approval had lapsed")
            elif what == "alarm" and detail["code"] in ("duplicate", "contradiction"):
                world.violate("alarm", id, detail["reason"])
            elif what == "alarm" and detail["code"] == "lookup_lags":
                self._told_of_a_lag(record)
            elif what == "lookup" and detail.get("error") == samples.NO_CONTROL_SHOWN:
                world.reach("a control was missing")
            if what in ("intent", "stalled", "replaced", "held"):
                self._verified[id] = 0
            text = detail.get("reason") or detail.get("error") or ""
            if _ODD_ANSWER.search(text):
                world.reach(f"an odd answer: {what}")
            elif _BUG.search(text):
                world.violate("unexpected_error", id, str(detail))
            world.moment(pod, what)
        if record.wait and not (before and before.wait):
            world.reach(f"waits for: {record.wait.kind}")
            if record.wait.kind == "breaker" and record.scope:
                self._judge_breaker(record)
            if self._is_over(record.wait):
                world.reach("an action parked after its list was woken")
        elif before and before.wait and not (record.wait or news):
            world.say(pod.name, f"[{record.key}] is woken")
            world.moment(pod, "woken")

    def _told_of_a_lag(self, record):
        world, provider = self._world, self._world.provider
        world.reach("a lookup's lag raised an alarm")
        late = any(max(it["shows_at"], it["indexed_at"]) > it["at"] for it in provider.ledger)
        if not (late or provider.hides):
            world.violate("false_alarm", record.id, "the lookup showed every effect at once")

    def _balanced(self, pod, write):
        world = self._world
        if write.retire:
            return
        balance = unpack(Stored(write.id, Stamp(), write.body)).balance
        held = {(write.id, id, it) for id, each in balance.reserved.items() for it in each}
        world.say(pod.name, f"<{balance.name}> has {len(held)} reservations", balance.spent)
        if held - self._reservations:
            self._reservations |= held
            world.reach("reserved")
            world.moment(pod, "reserved")

    def _refused(self, record, reason):
        """What was only reserved, and never came to an intent, is no ground for a refusal."""
        self._world.provider.rejected.add(record.id)
        amount, name, limit = re.match(r"(\d+) .*'(\w+)'.* is (\d+)", reason).groups()
        taken = [it[1] for each in self._intents.values() for it in each or () if it[0] == name]
        if sum(taken) + int(amount) <= int(limit):
            self._world.violate("false_refusal", record.id, reason)

    def has_retired(self):
        return bool(self._retired)

    def _judge_ending(self, record, write, news):
        """Our own failure ends no high-consequence action, and loses nothing of it (R19)."""
        world, id = self._world, record.id
        if "failed" in news and record.high_consequence and id not in world.provider.rejected:
            world.violate("spent_key", id, f"nobody rejected it: {record.reason}")
        if "stalled" not in news:
            return
        notices = [json.loads(it.value)["data"] for it in write.events if it.kind == "state"]
        told = sum(it["state"] == "stalled" and not it["alarm"] for it in notices)
        if told != news.count("stalled"):
            world.violate("miscounted_stall", id, f"it was announced {told} times")
        if record.state == "stalled" and news[-1] == "stalled":
            held = sum(it["key"][8:] == id for it in world.provider.ledger)
            if record.open_step or held != len(record.applied):
                world.violate("false_stall", id, "one of its effects is not settled")
            if not (record.payload and record.high_consequence):
                world.violate("false_stall", id, "it has no payload, or is low-consequence")

    def _judge_breaker(self, record):
        """A run has two scopes, which are too few for an outage. Only a repair has none."""
        if record.wait.name == breakers.name_of("provider", record.scope):
            self._world.reach("a scope was braked")
        elif "repair" not in self._world.catalog.handlers:
            self._world.violate("paid_for_a_neighbour", record.id, "the breaker is not its scope's")

    def _is_over(self, wait):
        if wait.kind == "pause":
            (fact,) = at_once(self._world.store.facts(0, [pauses.FACT]))
            return wait.name not in pauses.read_halts(fact.value).pauses
        return any(id in self.records and self.records[id].terminal for id, _ in wait.actions)

    def _note_parts(self, pod, write):
        world, last = self._world, self._writers.get(write.id)
        self._writers[write.id] = pod
        if write.parts:
            world.reach("a record was split")
            kept = [name for name in write.parts if name in write.stored_parts]
            if last and last.dead and world.journal and not all(map(world.journal.names, kept)):
                world.reach("the writer of a part died before it journaled")
            if last and len(kept) < len(write.parts):
                world.moment(pod, "part")

    def recovered(self):
        """What the journal did not have never happened, so begin again from what was restored."""
        world, ids = self._world, list(self.records)
        world.say("store", "is open")
        for id, stored in zip(ids, at_once(world.store.load(ids)), strict=True):
            if stored and not (stored.tombstone or _is_only_a_stop(unpack(stored))):
                record, lost = unpack(stored), self.records[id]
                if stored.parts:
                    world.reach("a split record was restored")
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
        for other in self.records.values():
            if other.braked:  # It has lost a permit to this one, and may need a new release.
                self._verified[other.id] = 0
        olds = [self.records.get(id) for how, id in record.links if how == "supersedes"]
        if any(how == "supersedes" for it in olds if it for how, _ in it.links):
            world.reach("sent at the end of a chain of successors")
        if detail["send"] > 1:
            world.reach("sent again")
        if record.kind != "action":
            world.reach(f"sent for a {record.kind}")
            return
        faults = {
            "after its cancel or successor was acknowledged": _name(record) in self._stopped,
            "before its notbefore": now_ms < record.not_before_ms,
            "after its expirytime": 0 < record.expires_ms < now_ms - slack_ms,
            "without an approval of this version": b'"approval":true' in record.payload
            and (record.id, record.version) not in self.granted,
            "out of its turn": record.ordered and ahead_of(record, self.records),
            "while its predecessor's effect is open": any(
                it.open_step and it.id in self._chains.get(record.id, ())
                for it in predecessors(record, self.records)
            ),
            "after its approval lapsed": self._approval_lapsed(record, detail["step"]),
            "during an incident that its release predates": record.type == "gated"
            and self._ignores_incident(record),
        }
        for why in filter(faults.get, faults):
            world.violate("forbidden_send", record.id, why)

    def _approval_lapsed(self, record, step):
        """One that an earlier step used does not bind the later ones."""
        until_ms, first = 0, None
        for entry in self.histories[record.id]:
            if entry.what in ("approval_requested", "replaced"):
                until_ms, first = entry.detail.get("expires_ms", 0), None
            elif entry.what == "intent":
                first = first or entry.detail["step"]
        world = self._world
        return first == step and 0 < until_ms < world.now_ms() - world.policy.max_skew_ms

    def _ignores_incident(self, record):
        (fact,) = at_once(self._world.store.facts(0, [fact_name("crm")]))
        crm = read_dependency("crm", fact.value)
        released = [it.detail for it in self.histories[record.id] if it.what == "released"]
        if not released or released[-1]["generations"] != {"crm": crm.generation}:
            return True
        grounds = released[-1].get("verifications") or released[-1].get("waives")
        return any(it.open for it in crm.incidents.values()) and not grounds

    def poisoned(self, pod, id):
        """An action that has taken two pods with it takes no other action's lease again (R20)."""
        world, worker = self._world, pod.node.worker
        whats = [it.what for it in self.histories.get(id, ())]
        self._poisonings[id] += 1
        self._verified.clear()  # Like any other fault, it can outlast a release.
        if self._poisonings[id] > _MAX_POISONINGS * (1 + whats.count("retried")):
            world.violate("endless_poison", id, "it keeps ending sidecars")
        if whats.count("lease_lost") >= 2 and "intent" not in whats and not world.faults.on:
            world.reach("a suspect ran")
            if len(worker._attempts) > 1 and len(self.records) > 1 and not pod.troubled:
                world.violate("poisoned_neighbour", id, "a suspect ran beside another action")

    def sending(self, key, number):
        intents = [it.detail for it in self.histories.get(key[8:], ()) if it.what == "intent"]
        started = self._world.provider.sends
        if len(intents) < sum(it[8:] == key[8:] for it in started):
            self._world.violate("send_without_intent", key, f"send {number} is not in the store")

    def proposed(self, type, job):
        self._payloads[first_name(type), label_of(job["key"])].append(job | {"key": ""})

    def acknowledged(self, event, taken=_UNACCOUNTED):
        """The event's offset is committed, so it will not come again."""
        world, data, type = self._world, event.data, first_name(event.type)
        if taken is _UNACCOUNTED:
            world.violate("lost_event", event.id, "its offset is committed, and it is nowhere")
        elif isinstance(taken, DeadLetter):
            if not any(letter.message == taken.message for letter in world.dead):
                world.violate("lost_event", event.id, "it was refused, and is no dead letter")
            jobs = self._payloads[type, label_of(data.get("key", ""))]
            if taken.code == "conflict" and jobs and all(it == jobs[0] for it in jobs):
                world.violate("false_conflict", event.id, "only the spelling of its key differs")
        elif event.type == "onceward.cancel":
            self._stopped.add((first_name(data["type"]), label_of(data["key"])))
        elif not event.type.startswith("onceward."):
            self._submitted.append((type, label_of(data["key"]), data, taken.answer))
            if taken.record.type not in ("", event.type):
                world.reach("a repeat was found under another type")
            if taken.record.key not in ("", data["key"]) and taken.answer == "duplicate":
                former = taken.record.key != taken.record.key.lower()
                world.reach(f"a repeat was found under {'a former' if former else 'its'} name")
            if "supersedes" in event.attributes and taken.answer != "stale":
                self._stopped.add((type, label_of(event.attributes["supersedes"])))

    def judge_batch(self, batch, taken):
        """An action that first came in one batch with its successor has never been sent."""
        events = {event.id for _, event in batch}
        for (_, event), outcome in zip(batch, taken, strict=False):
            old = event.attributes.get("supersedes")
            if not old or isinstance(outcome, DeadLetter) or outcome.answer == "stale":
                continue
            for id, record in self.records.items():
                first = self.histories[id][0].detail.get("event")
                if _name(record) == (first_name(event.type), label_of(old)) and first in events:
                    self._world.reach("superseded in its own batch")
                    if record.steps:
                        self._world.violate("forbidden_send", id, "its stop was in its batch")

    def verdict(self):
        world, ledger = self._world, self._world.provider.ledger
        queued = {it.id: it.key for it in self.records.values() if is_queued(it, self.records)}
        stored = {label_of(it.key): it.key for it in self.records.values()}
        keys = [stored.get(label, label) for _, label, _, _ in self._submitted]
        found = checker.check(
            ledger=ledger,
            outbox=world.outbox,
            submitted=[key for key in keys if key not in queued.values()],
            histories={
                id: [(it.at_ms, it.what, it.who, it.where, it.detail) for it in entries]
                for id, entries in self.histories.items()
            },
            states={id: record.state.value for id, record in self.records.items()},
            gated=["gated"],
            queued=queued,
            lost_data=bool(world.journal and world.journal.losses),
        )
        found += [checker.Violation("overspent", *it) for it in spending.exceeded(ledger)]
        for id, record in self.records.items():
            found += [checker.Violation(name, id, why) for name, why in self._outcome(record)]
        return found

    def _outcome(self, record):
        provider = self._world.provider
        lines = [it for it in provider.ledger if it["key"][8:] == record.id]
        if step := record.state == "unknown" and not record.diverged and record.open_step:
            failed = any(key[8:] == record.id for key in provider.failed_lookups)
            last = self._given_up.get(record.id, step.sends[-1])
            spent_ms = last.deadline_ms + self._world.policy.reconcile_budget_ms
            excused = failed or provider.lag_s == math.inf or record.since_ms > spent_ms
            if step.terms.lookup and step.terms.proves_absence and not excused:
                yield "needless_unknown", f"a lookup could settle it: {record.reason}"
        if record.diverged and not any(pod.release for pod in self._world.pods):
            yield "needless_unknown", f"no deploy changed its handler: {record.reason}"
        if record.kind != "action":
            return
        label = label_of(record.key)
        sent = [(job, answer) for _, key, job, answer in self._submitted if key == label]
        for line in lines:
            if line["version"] != record.version:
                yield "stale_request", f"version {line['version']} was applied, and replaced"
            for job, _ in sent:
                same = job.get("version", 0) == line["version"]
                if same and not line["note"].endswith(job.get("note", "")):
                    yield "damaged_request", "the provider did not get all that was proposed"
                if same and job.get("variant", 0) != line["variant"]:
                    yield "hidden_conflict", "one payload was acknowledged, and another applied"
        if len({line["draft"] for line in lines} - {"changed"}) > 1:
            yield "forgotten_value", "two steps saw different remembered values"
        if record.state == "succeeded" and sent:
            results = [it["result"] for it in sorted(lines, key=lambda it: it["purpose"])]
            told = json.loads(record.result)
            told = [told] if record.step("call") else told  # That is the step of an `@action`.
            if len(lines) != len(sent[0][0]["steps"]) or told != results:
                yield "false_receipt", f"it succeeded with {record.result}, and did {results}"
        yield from self._compensation(record, lines)

    def _compensation(self, record, lines):
        undone = {it.get("undoes") for it in self._world.provider.ledger}
        children = [self.records.get(id) for how, id in record.links if how == "compensation"]
        receipt = self._world.receipts.get(record.id)
        settled = receipt and all(effect["state"] != "open" for effect in receipt["effects"])
        owed = settled and record.state != "succeeded" and not record.step("call")
        if owed and len([it for it in children if it]) != len(lines):
            yield "missing_compensation", f"it is {record.state}, with {len(lines)} effects"
        if not owed and any(line["result"]["line"] in undone for line in lines):
            yield "wrong_compensation", f"an effect was undone although it is {record.state}"
