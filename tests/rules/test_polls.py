"""Asking a provider about an accepted request by its own name for it."""

import pytest

from onceward import Accepted, Rejected, Report, effect
from onceward.core.rules.erasure import blank
from onceward.testing import Sidecar
from tests.rules.test_handlers import outcome, performing


def accepted(answer, **terms):
    sends = []

    @effect(timeout=5, settle=5, **terms)
    async def order(key: str, request) -> int:
        sends.append(key)
        raise Accepted("queued as job-7", reference="job-7")

    order.poll(answer)
    return order, sends


def refuses(key, reference):
    raise Rejected("400")


@pytest.mark.parametrize(
    ("answer", "state"),
    [
        (lambda key, job: Report(key, "applied", result=int(job[4:])), "succeeded"),
        (lambda key, job: Report(key, "rejected"), "failed"),
        (lambda key, job: None, "unknown"),
        (lambda key, job: Report(key, "applied", result="sign in"), "unknown"),
        (lambda key, job: Report("0" * 32, "rejected"), "unknown"),
        (lambda key, job: Report(key, "done"), "unknown"),
        (lambda key, job: True, "unknown"),
        (refuses, "unknown"),
    ],
)
async def test_only_a_report_settles_it_and_nothing_is_sent_again(answer, state):
    order, sends = accepted(answer, key_window=3600)
    order.lookup(lambda key, request: [])
    action = await outcome(performing(order), reconcile_budget=60)
    assert (action.state, len(sends)) == (state, 1)


async def test_the_reference_is_neither_published_nor_kept_after_erasure():
    order, _ = accepted(lambda key, job: Report(key, "applied", result=1))
    async with Sidecar(performing(order, conceal=["result"])) as sidecar:
        action = await sidecar.run(await sidecar.submit("t", {"k": 1}))
        [record] = await sidecar._host.records()
    assert action.state == "succeeded"
    assert "job-7" not in str(sidecar.events)
    assert "job-7" in repr(record)
    blank(record, b"secret")
    assert "job-7" not in repr(record)


@pytest.mark.parametrize("reference", [7, "x" * 201, "\ud800"])
def test_a_reference_that_cannot_be_stored_is_refused(reference):
    with pytest.raises((TypeError, ValueError), match="reference"):
        Accepted(reference=reference)
