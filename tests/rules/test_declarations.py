"""What a plugin declares is stored as it is, so a wrong type is refused before that."""

import pytest

from onceward import Repair, Stale, effect, handler, verifier
from tests.rules.bank import Bank


@pytest.mark.parametrize(
    ("name", "declare"),
    [
        ("policy", lambda: handler("t", policy=3)),
        ("ordered", lambda: handler("t", ordered=1)),
        ("mapping", lambda: verifier("crm", mapping=3)),
        ("owner", lambda: verifier("crm", owner=["sales", "support"])),
        ("provider", lambda: effect(timeout=1, settle=1, provider=7)),
        ("proves_absence", lambda: Bank().effect("a").lookup(proves_absence=0)),
        ("dependency", lambda: Stale(("crm", "eu"))),
        ("repair", lambda: Stale("crm", repair="crm.backfill")),
        ("type", lambda: Repair(7)),
    ],
)
def test_a_value_of_another_type_is_refused_by_name(name, declare):
    with pytest.raises(TypeError, match=f"{name} must be a"):
        declare()
