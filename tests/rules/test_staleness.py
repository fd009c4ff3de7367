"""Which entries of a history refuse a decision that was made before them."""

import pytest
from msgspec.structs import replace

from onceward.core.change import Change, Policy
from onceward.core.record import Record, Send, SendStatus, Step, Terms
from onceward.core.rules import samples
from onceward.core.rules.staleness import why_stale

POLICY = Policy(namespace="shop", where="here")
SUBJECTS = ("action", "absence", "hold", "alarm")
ABOUT = {"dependency": "crm", "incident": "gap", "generation": 1}
SEND = {"step": "pay", "send": 1}
EVIDENCE = ("action", "absence", "hold")


def failed(aspect):
    findings = [{"aspect": aspect, "passed": False, "detail": "no"}]
    return ABOUT | {"verification": 1, "passed": False, "findings": findings}


def refused_by(what, detail, lag_ms=0):
    step = Step("pay", "pay", "bank", Terms(1000, 1000), b"", lag_ms=lag_ms)
    step = replace(step, sends=(Send(1, (0, 1), 0, 1000, SendStatus.AMBIGUOUS),))
    before = Record(id="a", type="t", key="k", lane="t", created_ms=0, since_ms=0, steps=(step,))
    change = Change("a", before, 10_000, POLICY)
    change.note("verification", **failed("fresh"))
    change.note(what, "ann", **detail)
    return tuple(it for it in SUBJECTS if why_stale(change.record, 1, it, POLICY))


@pytest.mark.parametrize(
    ("what", "detail", "subjects"),
    [
        ("delivered", {"answer": "duplicate"}, ()),
        ("belief", {"claim": "it failed"}, ()),
        ("unknown", {}, ()),
        ("lookup", {"step": "pay", "error": "503"}, ()),
        ("lookup", {"step": "pay", "matches": 0, "conclusive": False}, ()),
        ("lookup", {"step": "pay", "error": samples.NO_CONTROL_SHOWN}, ("absence",)),
        ("lookup", {"step": "pay", "matches": 1}, EVIDENCE),
        ("lookup", {"step": "pay", "matches": 0, "conclusive": True}, EVIDENCE),
        ("poll", SEND | {"error": "503"}, ()),
        ("poll", SEND | {"outcome": "accepted"}, ("absence",)),
        ("reply", SEND | {"outcome": "ambiguous"}, ("absence",)),
        ("work_ended", SEND, ("absence",)),
        ("callback", SEND | {"outcome": "applied", "counts": True}, EVIDENCE),
        ("intent", SEND, EVIDENCE),
        ("replaced", {"version": 1}, EVIDENCE),
        ("resolved", {"finding": "recheck", "why": "x"}, ()),
        ("resolved", {"finding": "not_applied", "why": "x"}, EVIDENCE),
        ("held", ABOUT, ("hold",)),
        ("verification", failed("fresh"), ()),
        ("verification", failed("complete"), ("hold",)),
        ("alarm", {"code": "duplicate"}, SUBJECTS),
        ("from_a_newer_release", {}, EVIDENCE),
    ],
)
def test_only_what_matters_refuses(what, detail, subjects):
    assert refused_by(what, detail) == subjects


def test_a_lookup_that_finds_a_lag_makes_an_earlier_look_too_early():
    nothing = {"step": "pay", "matches": 0, "conclusive": False}
    assert refused_by("lookup", nothing, lag_ms=60_000) == ("absence",)
    assert refused_by("lookup", nothing, lag_ms=2000) == ()


@pytest.mark.parametrize("revision", [-1, 1])
def test_a_revision_that_never_was_is_refused(revision):
    record = Record(id="a", type="t", key="k", lane="t", created_ms=0, since_ms=0)
    assert "no revision" in why_stale(record, revision, "action", POLICY)
