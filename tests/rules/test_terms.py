from onceward.core.record import Terms
from onceward.core.rules.reconciliation import safest


def test_a_deploy_shortens_no_wait_of_a_send_that_is_already_open():
    then = Terms(1000, settle_ms=30_000, key_window_ms=60_000, callback_within_ms=600_000)
    now = Terms(1000, settle_ms=0, key_window_ms=900_000, callback_within_ms=0, lookup=True)
    assert safest(then, now) == Terms(1000, 30_000, 60_000, 600_000, lookup=True)
