"""Only an answer of the declared shape is evidence, and an accepted request is asked for (R17)."""

import pytest

from tests.schedules.stage import LOST_REPLY, schedule
from tests.sim.provider import Fate


@schedule
async def test_a_lookup_that_returns_no_list_does_not_prove_absence(stage):
    stage.line_up(LOST_REPLY)
    stage.faults.lookups.extend([(0.005, "odd")] * 100)
    await stage.submit("lookup")
    assert await stage.outcome() == ("unknown", ["a/0"])


@pytest.mark.parametrize("how", ["odd", "fails"])
@schedule
async def test_a_poll_that_fails_or_is_about_another_request_settles_nothing(stage, how):
    stage.line_up(Fate(reply="accepted"))
    stage.faults.lookups.extend([(0.005, how)] * 2)
    await stage.submit("polled")
    assert await stage.outcome() == ("succeeded", ["a/0"])


@schedule
async def test_an_accepted_request_is_polled_for_longer_than_settle_and_not_sent_again(stage):
    stage.line_up(Fate(reply="accepted", lands_s=1.5))
    await stage.submit("polled_lookup")
    assert await stage.outcome() == ("succeeded", ["a/0"])
    assert len(stage.provider.sends) == 1
