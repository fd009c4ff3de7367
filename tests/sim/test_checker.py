"""Each of the checker's checks can fire, and none does on a clean run."""

import ast
import json
from copy import deepcopy
from pathlib import Path

import pytest

from tests.support import checker

ID, OTHER = "a" * 24, "b" * 24
KEY = "1" * 8 + ID
NAME = {"id": ID, "type": "pay", "key": "7", "scope": "", "kind": "action"}
HOLD = {"dependency": "crm", "incident": "i"}
RELEASE = {
    "release": 1,
    "version": 0,
    "step": "charge",
    "expires_ms": 100,
    "approvals": ["d"],
    "verifications": [1],
}


def entry(what, **detail):
    return {"at_ms": 1, "what": what, "who": "", "where": "", "detail": detail}


def notice(state, owner="operator", id="n"):
    data = {"action": NAME, "state": state, "explanation": {"owner": owner}}
    return {"id": id, "type": "onceward.state", "data": data}


class Run:
    """A clean run: approved, held, verified, released, sent once."""

    def __init__(self):
        self.effect = {"step": "charge", "key": KEY, "state": "applied", "sends": 1, "result": 5}
        self.receipt = {"action": NAME, "state": "succeeded", "effects": [self.effect]}
        self.ledger = [{"key": KEY, "purpose": "charge 7", "result": 5}]
        self.outbox = [{"id": "r", "type": "onceward.receipt", "data": self.receipt}]
        self.submitted = ["7", ("pay", "", "7")]
        self.states = {ID: "succeeded"}
        self.history = [
            entry("admitted"),
            entry("approval_requested", digest="d"),
            entry("approved", digest="d"),
            entry("held", **HOLD),
            entry("verification", verification=1, passed=True, **HOLD),
            entry("released", **RELEASE),
            entry("running"),
            entry("release_consumed", release=1),
            entry("intent", step="charge", send=1, release=1),
            entry("succeeded"),
        ]

    def at(self, what):
        return next(n for n, it in enumerate(self.history) if it["what"] == what)

    def edit(self, what, **detail):
        self.history[self.at(what)]["detail"].update(detail)

    def drop(self, *whats):
        self.history = [it for it in self.history if it["what"] not in whats]

    def before(self, what, new):
        self.history.insert(self.at(what), new)

    def republish(self, id, **data):
        event = deepcopy(self.outbox[0])
        event["data"].update(data)
        self.outbox.append(event | {"id": id})

    def leave(self, state, *events):
        self.outbox, self.states[ID] = list(events), state
        self.history[-1] = entry(state)

    def names(self, **options):
        found = checker.check(
            ledger=self.ledger,
            outbox=[json.dumps(event) for event in self.outbox],
            submitted=self.submitted,
            histories={ID: self.history},
            states=self.states,
            **options,
        )
        return {violation.name for violation in found}


FAULTS = [
    ("duplicate_effect", lambda run: run.ledger.append(KEY)),
    ("duplicate_effect", lambda run: run.ledger.append({"key": "2" + KEY, "purpose": "charge 7"})),
    ("second_receipt", lambda run: run.republish("r", attempts=2)),
    ("second_receipt", lambda run: run.republish("r2")),
    ("second_action", lambda run: run.republish("r2", action=NAME | {"id": OTHER}, effects=[])),
    ("event_changed", lambda run: run.outbox.extend([notice("succeeded", it) for it in "ab"])),
    ("ending_changed", lambda run: run.outbox.append(notice("pending"))),
    ("ending_changed", lambda run: run.states.update({ID: "failed"})),
    ("ending_changed", lambda run: run.before("succeeded", entry("failed"))),
    ("false_receipt", lambda run: run.receipt.update(state="running", partial=True)),
    ("false_receipt", lambda run: run.effect.update(state="open")),
    ("false_receipt", lambda run: run.receipt.update(state="failed")),
    ("unreported_effect", lambda run: run.effect.update(state="not_applied")),
    ("unreported_effect", lambda run: run.ledger.append("2" * 8 + ID)),
    ("unreported_effect", lambda run: run.ledger.append("2" * 8 + OTHER)),
    ("phantom_effect", lambda run: run.ledger.clear()),
    ("phantom_effect", lambda run: run.effect.update(state="duplicate")),
    ("wrong_result", lambda run: run.effect.update(result=6)),
    ("lost_action", lambda run: run.submitted.append("8")),
    ("lost_action", lambda run: run.submitted.append(("pay", "acme", "7"))),
    ("missing_receipt", lambda run: run.outbox.clear()),
    ("unfinished", lambda run: run.leave("reconciling")),
    ("unowned", lambda run: run.leave("unknown")),
    ("unowned", lambda run: run.leave("unknown", notice("unknown", "nobody"))),
    ("unowned", lambda run: run.leave("stalled", notice("unknown"))),
    ("miscounted_stall", lambda run: run.before("running", entry("stalled"))),
    (
        "miscounted_stall",
        lambda run: run.leave("stalled", *[notice("stalled", id=n) for n in "ab"]),
    ),
    ("false_retry", lambda run: run.before("running", entry("retried"))),
    (
        "false_retry",
        lambda run: [run.before("running", entry(it)) for it in ("stalled", "pending")],
    ),
    ("incomplete_history", lambda run: run.drop("admitted")),
    ("incomplete_history", lambda run: run.drop("succeeded")),
    ("incomplete_history", lambda run: run.drop("intent")),
    ("incomplete_history", lambda run: run.edit("intent", send=2)),
    ("incomplete_history", lambda run: run.effect.update(sends=2)),
    ("forbidden_send", lambda run: run.before("intent", entry("stop"))),
    ("forbidden_send", lambda run: run.drop("running")),
    ("second_release", lambda run: run.before("running", entry("released", **RELEASE))),
    ("unverified_release", lambda run: run.edit("verification", passed=False)),
    ("unverified_release", lambda run: run.edit("verification", incident="another")),
    ("ungated_send", lambda run: run.drop("release_consumed")),
    ("ungated_send", lambda run: run.before("running", entry("release_voided", release=1))),
    ("ungated_send", lambda run: run.edit("released", expires_ms=1)),
    ("ungated_send", lambda run: run.edit("released", step="refund")),
    ("ungated_send", lambda run: run.edit("released", approvals=[])),
    ("ungated_send", lambda run: run.drop("approved")),
    ("ungated_send", lambda run: run.before("running", entry("replaced", version=2))),
    (
        "ungated_send",
        lambda run: run.before("succeeded", entry("intent", step="b", send=1, release=1)),
    ),
]


@pytest.mark.parametrize(("name", "spoil"), FAULTS)
def test_a_fault_is_named(name, spoil):
    run = Run()
    spoil(run)
    assert name in run.names()


def test_a_clean_run_passes_with_its_receipt_published_twice():
    run = Run()
    run.republish("r")
    assert run.names(gated=["pay"]) == set()


@pytest.mark.parametrize("state", ["unknown", "stalled"])
def test_an_action_that_rests_with_an_owner_passes(state):
    run = Run()
    run.leave(state, notice(state))
    assert run.names() == set()


def test_a_loss_of_data_excuses_a_stalls_missing_notice_only_once_the_action_has_ended():
    ended, waiting = Run(), Run()
    ended.before("running", entry("stalled"))
    waiting.leave("stalled")
    assert "miscounted_stall" not in ended.names(lost_data=True)
    assert "miscounted_stall" in waiting.names(lost_data=True)


def test_progress_is_not_asked_for_while_faults_go_on():
    run = Run()
    run.leave("reconciling")
    assert run.names(settled=False) == set()


def test_progress_is_not_asked_of_an_action_that_waits_for_its_turn():
    run = Run()
    run.leave("pending", notice("pending"))
    assert (run.names(), run.names(queued=[ID])) == ({"unfinished"}, set())


def test_an_override_stands_in_for_a_verification():
    run = Run()
    run.edit("released", verifications=[], waives=["crm"])
    assert run.names() == set()


def test_a_gated_type_needs_a_release_even_where_nothing_held_it():
    run = Run()
    run.drop("approval_requested", "held", "released", "release_consumed")
    del run.history[run.at("intent")]["detail"]["release"]
    assert (run.names(), run.names(gated=["pay"])) == (set(), {"ungated_send"})


def test_the_checker_imports_nothing_of_the_sidecar():
    nodes = list(ast.walk(ast.parse(Path(checker.__file__).read_text())))
    modules = {it.module for it in nodes if isinstance(it, ast.ImportFrom)}
    modules |= {name.name for it in nodes if isinstance(it, ast.Import) for name in it.names}
    assert modules == {"json", "collections", "collections.abc", "typing"}
