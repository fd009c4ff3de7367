"""Ways to break each rule on purpose. They are applied only to a temporary copy of the package."""

from typing import NamedTuple


class Mutation(NamedTuple):
    rule: str
    what: str
    file: str
    old: str
    """It must occur in the file exactly once."""
    new: str


def _in(file):
    return lambda rule, what, old, new: Mutation(rule, what, file, old, new)


admission = _in("core/rules/admission.py")
approvals = _in("core/rules/approvals.py")
endings = _in("core/rules/endings.py")
evidence = _in("core/rules/sends.py")
gate = _in("core/rules/gate.py")
operator = _in("core/rules/operator.py")
samples = _in("core/rules/samples.py")
sampler = _in("runtime/sampler.py")
reconciliation = _in("core/rules/reconciliation.py")
change = _in("core/change.py")
attempt = _in("runtime/attempt.py")
admit = _in("runtime/admit.py")
brakes = _in("runtime/brakes.py")
breakers = _in("core/breakers.py")
ramp = _in("core/ramp.py")
control = _in("runtime/control.py")
intake = _in("runtime/intake.py")
relay = _in("runtime/relay.py")
handover = _in("store/redis/outbox.py")
declared = _in("runtime/declared.py")
sending = _in("runtime/sending.py")
attempts = _in("core/rules/attempts.py")
worker = _in("runtime/worker.py")
budgets = _in("core/rules/budgets.py")
waits = _in("core/rules/waits.py")
indexes = _in("core/indexes.py")
naming = _in("core/naming.py")
lineage = _in("core/lineage.py")
committer = _in("runtime/committer.py")
reconciler = _in("runtime/reconciler.py")
waker = _in("runtime/waker.py")
fold = _in("store/journal/fold.py")
journal = _in("store/journal/store.py")
markers = _in("store/journal/markers.py")
recovery = _in("store/journal/recovery.py")
writer = _in("store/journal/writer.py")

MUTATIONS = [
    sending(
        "R1",
        "the deadline starts after the intent's commit",
        "        engine, effect = lease.engine, self.effect\n",
        "        engine, effect = lease.engine, self.effect\n"
        "        self.deadline = Deadline(engine.clock, self.intent.terms.timeout_ms)\n",
    ),
    attempt(
        "R1",
        "no answer from the store counts as yes",
        "            except FactsChanged:\n",
        "            except Unavailable:\n"
        "                send = Send(1, self._fence, 0, 0)\n"
        "                dispatch.deadline = sending.Deadline(self._engine.clock, 200)\n"
        "            except FactsChanged:\n",
    ),
    admit(
        "R1",
        "an admission that was refused sends all the same",
        "        self._program = self._intended = None\n",
        "",
    ),
    declared(
        "R2",
        "an unconfirmed intent takes back that of another delivery",
        "mark = self._process, next(self._numbers)",
        "mark = -1, 0",
    ),
    evidence(
        "R1",
        "a thread's deadline does not stretch",
        "max(send.deadline_ms, reply.overran_ms)",
        "send.deadline_ms",
    ),
    sending(
        "R2",
        "an error counts as not applied",
        "Reply(SendStatus.AMBIGUOUS, reason=describe(",
        "Reply(SendStatus.REFUSED, reason=describe(",
    ),
    evidence(
        "R2",
        "a refusal refutes every send",
        "refute(change, step, [send], reply.status,",
        "refute(change, step, list(step.sends), reply.status,",
    ),
    reconciliation(
        "R3", "no match counts before settle", "max(terms.settle_ms, step.lag_ms)", "step.lag_ms"
    ),
    evidence(
        "R3",
        "no match counts by when the lookup ended",
        "lookup.controlled and _may_be_absent(step) and all_quiet(change, step, lookup.began_ms)",
        "_may_be_absent(step) and all_quiet(change, step, change.now_ms)",
    ),
    reconciler(
        "R3", "a failed lookup counts as no match", "began_ms, error=describe(error)", "began_ms"
    ),
    reconciliation(
        "R4",
        "a resend need only start inside the window",
        "delay_ms + terms.timeout_ms + terms.settle_ms",
        "delay_ms",
    ),
    reconciliation(
        "R4", "the window counts from the last send", "step.sends[0].at_ms", "step.sends[-1].at_ms"
    ),
    evidence(
        "R5",
        "a negative callback with no number counts",
        "(1 if len(step.sends) == 1 else None)",
        "len(step.sends)",
    ),
    operator(
        "R5",
        "an operator's negative counts at once",
        "if last.status is SendStatus.IN_FLIGHT or now_ms < quiet_ms:",
        "if False:",
    ),
    operator("R5", "an export is recorded twice", "if step.matches >= it.matches:", "if False:"),
    operator(
        "R5",
        "a listed effect is taken as absent",
        "sends.apply(change, step, it.result, matches=it.matches)",
        "sends.refute(change, step, list(step.sends), SendStatus.ABSENT)",
    ),
    operator(
        "R5",
        "a listed effect leaves its action unknown",
        "if step.open and record.state in (State.UNKNOWN, State.RECONCILING):",
        "if False:",
    ),
    attempts(
        "R6",
        "a rejected step is sent again on replay",
        " or (known.rejection is not None and not known.open)",
        "",
    ),
    attempts(
        "R6",
        "a renamed step is no divergence",
        "if step.name not in performed and not step.void:",
        "if False:",
    ),
    attempt(
        "R6",
        "a remembered value is computed again",
        "raw = self._lease.record.remembered.get(name)",
        "raw = None",
    ),
    change("R7", "a worker's fence is not compared", " or record.fence != fence", ""),
    evidence(
        "R7",
        "a late reply is thrown away",
        "if step is None or send is None:",
        "if step is None or send is None or record.fence != fence:",
    ),
    evidence(
        "R8",
        "late evidence changes an ending",
        "    if contradicts:\n",
        "    if record.terminal:\n        record.state = State.SUCCEEDED\n    if contradicts:\n",
    ),
    endings(
        "R8", "a late cancel ends it again", "if record.terminal or record.stop:", "if record.stop:"
    ),
    endings(
        "R9",
        "a cancel does not wait for an open effect",
        "    if cannot_replay and not record.open_step:\n",
        "    record.steps = tuple(step for step in record.steps if not step.open)\n"
        "    if cannot_replay or not record.applied:\n",
    ),
    endings("R9", "an intent commits after a stop", "if record.stop is None:", "if True:"),
    endings("R9", "a partial ending undoes nothing", "if step.terms.undo:", "if False:"),
    admission(
        "R9",
        "a cancel of a deleted action gets a receipt",
        '            high_consequence=rule.consequence == "high",\n',
        "",
    ),
    admission(
        "R10",
        "another payload counts as a duplicate",
        "Answer.DUPLICATE if same else Answer.CONFLICT",
        "Answer.DUPLICATE",
    ),
    admission(
        "R10",
        "a version replaces one whose effect is open",
        " or record.open_step or record.applied",
        " or record.applied",
    ),
    admission(
        "R10",
        "a new version leaves the fence alone",
        '    endings.route(change, f"replaced by version {proposal.version}")\n',
        "    if record.state is not State.RUNNING:\n        endings.route(change)\n",
    ),
    intake("R11", "an offset is committed without the store", "if outage:", "if False:"),
    relay(
        "R11",
        "the outbox is advanced before it is published",
        "await publisher.publish(",
        "await store.advance_outbox(shard, batch.cursor); await publisher.publish(",
    ),
    handover("R11", "a hand-over skips another process's events", "start == self._end and ", ""),
    gate("R12", "a failed verification releases", " and self.verification.passed", ""),
    gate("R12", "a release does not expire", "        and now_ms < active.expires_ms\n", ""),
    change("R12", "an intent is not guarded by the generation", "self.facts += facts", "pass"),
    approvals(
        "R12",
        "an approval is not bound to what was shown",
        "if version not in (None, record.version) or digest != approval.digest:",
        "if False:",
    ),
    brakes("R13", "sends go on under clock skew", "> self._engine.policy.max_skew_ms:", "< 0:"),
    journal(
        "R13",
        "an intent is not journaled",
        "else:\n                    entries.append(_written(",
        "elif not write.not_after_ms:\n                    entries.append(_written(",
    ),
    journal(
        "R13",
        "the relay publishes what is not journaled",
        "if not writer.has_event(event)",
        "if False",
    ),
    journal(
        "R13", "an ending is journaled without its compensation", "if write.related:", "if False:"
    ),
    journal(
        "R13",
        "a head is journaled without a part that a dead writer stored",
        " and writer.has_version(write.id, write.expect.version)",
        "",
    ),
    fold(
        "R13",
        "a checkpoint leaves the parts behind",
        "self._part(id, name) for",
        'b"" for',
    ),
    recovery(
        "R13", "an older copy is believed", "return stored.tombstone or (", "return True or ("
    ),
    recovery("R13", "a replay repeats the copy's events", "fold.drop_events(events)", "pass"),
    recovery(
        "R13",
        "a replay leaves an overtaken action free to send",
        "await _add_overtaken(fold, store)",
        "pass",
    ),
    fold("R13", "a replay rewrites the copy's receipt", "if record.terminal:", "if False:"),
    fold("R13", "a replay does without the copy's parts", "in stored.parts.items()]", "in ()]"),
    recovery(
        "R13", "a copy that missed an epoch is kept", "fold.written_in <= found.least_epoch", "True"
    ),
    recovery(
        "R13",
        "a recovery goes on after a later one",
        "await log.end(Part.MARKERS) != epoch",
        "False",
    ),
    markers(
        "R13", "a journal that is behind is believed", "if anchor is None or (", "if True or ("
    ),
    writer(
        "R13",
        "a journal that was cut short is written on",
        "offset - len(frames) < reached",
        "False",
    ),
    control(
        "R14",
        "any role can sign anything",
        "roles=_ROLES[event.type]",
        'roles=("approver", "provider", "monitor")',
    ),
    endings(
        "R15", "retention leaves no tombstone", '"tombstone" if permanent else "delete"', '"delete"'
    ),
    endings(
        "R15",
        "attempts are not bounded",
        "record.failures >= change.policy.max_attempts",
        "False",
    ),
    admission(
        "R15",
        "an old event is admitted",
        "    until_ms = sent_ms + ",
        "    until_ms = 2 * sent_ms + ",
    ),
    naming("R16", "former names are not checked", "if len(found) > 1", "if False"),
    naming("R16", "a new type name forgets the old one", "renames or space != old.type", "renames"),
    lineage(
        "R16",
        "each name of a type gives ids of its own",
        'space="" if space == type else space',
        'space=""',
    ),
    committer("R16", "a write is not guarded by the key rule", "+= pending.pinned", "+= ()"),
    reconciler(
        "R17",
        "a lookup that returns no list counts as no match",
        "    if not isinstance(matches, list",
        "    matches = matches or []\n    if not isinstance(matches, list",
    ),
    reconciler("R17", "a poll counts for another request", " and report.key == key", ""),
    samples("R18", "there are no controls", "if send.status is SendStatus.APPLIED:", "if False:"),
    reconciler("R18", "no match needs no later control", "if not all(newer) or not", "if not"),
    samples(
        "R18",
        "no match needs no earlier control",
        "[: max(2, earlier)]",
        "[:0]",
    ),
    samples(
        "R18",
        "a control of the same time will do",
        "at_ms >= landed_by(doubted)]",
        "at_ms >= sent_ms]",
    ),
    reconciliation(
        "R18",
        "the observed lag is no bound",
        "max(terms.settle_ms, step.lag_ms)",
        "terms.settle_ms",
    ),
    sampler(
        "R18",
        "no other pod is asked for a control",
        "self._keep(self._newest.pop(fact.removeprefix(_WANTED), None))",
        "pass",
    ),
    endings("R18", "there is only one late lookup", "(is_last or landed) and", "True and"),
    endings("R19", "our own failure ends an action", "if not record.high_consequence:", "if True:"),
    endings(
        "R19",
        "an action stalls with its effect open",
        "    if record.open_step:\n        change.park(",
        "    if record.open_step and not out_of_attempts(change):\n        change.park(",
    ),
    endings("R19", "a release outlives a stall", 'void_release(change, "the action stalled")', ""),
    reconciliation("R19", "a stall is announced twice", " or record.state is State.STALLED", ""),
    operator(
        "R19",
        "a second retry starts the action again",
        "        require_author(decision)\n        return\n",
        '        change.note("retried")\n'
        '        return reconciliation.go_on(change, "retried", decision.by)\n',
    ),
    waits(
        "R20",
        "a waiting action polls",
        "(state, due_ms, reason)",
        "(state, change.now_ms + 400, reason)",
    ),
    waker("R20", "wait lists are never swept", "if waiting and", "if False and"),
    waker(
        "R20", "an action that parks does not look at its list", "self.look_at(record.wait)", "pass"
    ),
    attempts("R20", "a successor does not wait", "elif predecessor and", "elif False and"),
    gate(
        "R20",
        "a released action queues again",
        "attempts.start(change)\n        return True",
        "change.park(State.PENDING, change.now_ms)\n        return False",
    ),
    attempts(
        "R20",
        "a neighbour's crash spends an attempt",
        "if suspects.has_crashed_alone(record):",
        "if True:",
    ),
    worker("R20", "a suspect runs beside others", "await self._isolation.enter(lease)", "pass"),
    attempts(
        "R15", "a lookup can kill sidecars without end", "record.unfinished_reads += 1", "pass"
    ),
    sending(
        "R17", "a stuck send is taken to have ended", 'be stopped", running=True)', 'be stopped")'
    ),
    breakers("R20", "one scope opens the provider's breaker", "_SCOPES = 3", "_SCOPES = 1"),
    breakers("R20", "many scopes do not open it", "_SCOPES = 3", "_SCOPES = 10**6"),
    breakers("R20", "failures without a scope do not open it", " or unscoped)", ")"),
    breakers("R20", "the only scope's outage is not noticed", "silent=silent", "silent=False"),
    breakers("R20", "failing scopes take the provider's probes", "Blame(scopes,", "Blame({},"),
    breakers(
        "R20", "a scope's breaker outlasts an outage", "min(own.until_ms, now_ms)", "own.until_ms"
    ),
    breakers("R20", "scopes' breakers are not bounded", "by_end[-MAX_SCOPES:]", "by_end"),
    ramp("R20", "sends are not ramped up", "size: float = 0", "size: float = 1000"),
    ramp("R20", "a window stays wide after an outage", "provider in it.breakers or ", ""),
    ramp("R20", "a window stays wide after a quiet time", "> _QUIET_S", "> 10**6"),
    ramp("R20", "a window widens while a queue grows", "elif is_prompt and", "elif True and"),
    ramp("R20", "a window widens while sends are overdue", " and sender not in overdue", ""),
    ramp("R20", "a window does not narrow at failures", "self.size - 1), 0", "self.size), 0.5"),
    ramp("R20", "lost replies keep a window narrow", "self._setbacks < _SETBACKS and ", ""),
    ramp("R20", "a braked scope's failures slow the ramp", "elif new - old:", "elif False:"),
    ramp("R20", "sends that hang take every permit", "max(1, permits // 2)", "permits"),
    budgets("R21", "reservations take no room", "needed, balance.reserved_amount()]", "needed]"),
    budgets("R21", "an open effect is given back", 'given_up else "open"', 'given_up else "void"'),
    budgets("R21", "an open effect ages", "step.matches or given_up", "True"),
    budgets(
        "R21", "an unverifiable effect ages at once", "terminal and now_ms >=", "terminal or 0 >"
    ),
    budgets(
        "R21",
        "a reservation is void before its intent",
        "if was_sent or was_refused else",
        "if True else",
    ),
    budgets("R21", "a dead worker's reservation stays", "record.fence > ticket[:2]", "False"),
    budgets("R21", "an old copy voids a new reservation", "record.fence > ticket[:2]", "True"),
    budgets("R21", "a mere reservation refuses", 'return "needs_review"', 'return "refused"'),
    budgets("R21", "late evidence is not counted", "if is_current and step", "if False and step"),
    budgets(
        "R21", "a lost action has spent", "not found and reservation.at_ms <", "not found and 0 <"
    ),
    evidence(
        "R21", "a refuted effect keeps its amount", "if step.charge and not (", "if False and ("
    ),
    committer("R20", "sidecars keep racing for a budget", "pending.rounds % 2 == 0", "False"),
    indexes("R20", "scopes do not take turns", "record.scope and not record.ordered", "False"),
]
