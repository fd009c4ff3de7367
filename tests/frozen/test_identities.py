"""If one of these changes, a repeat of a stored action is sent to its provider again."""

from decimal import Decimal
from pathlib import Path

import pytest
import yaml

from onceward.core import identity, jsonvalue
from onceward.plugins.catalog import load
from onceward.plugins.configured import Configuration


@pytest.mark.parametrize(
    ("name", "action", "key"),
    [
        (
            ("shop", "shop.order.charge", "", "A-1"),
            "0637daa5ef950ba32fc75a03",
            "c0ae52590637daa5ef950ba32fc75a03",
        ),
        (
            ("shop", "shop.order.charge", "acme", "A-1"),
            "f018f839d2bf09e3d7fa5354",
            "72f27ad9f018f839d2bf09e3d7fa5354",
        ),
        (
            ("店", "t", "客户", '["é","7"]'),
            "cb8696a3ea9513cba6b1a481",
            "c7679cdbcb8696a3ea9513cba6b1a481",
        ),
        (
            ("shop", "crm.backfill", "", '["crm","sync-1",1]', "repair"),
            "b55beffb93d1082945a2d540",
            "86296da3b55beffb93d1082945a2d540",
        ),
    ],
)
def test_action_ids_and_external_keys(name, action, key):
    assert identity.action_id(*name) == action
    assert identity.external_key(action, "charge") == key


def test_a_compensations_id():
    assert identity.compensation_id("f" * 24, "charge") == "f603e2e5dc0c6daa9fbbd261"


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ("A-1", "A-1"),
        (7.0, "7"),
        (Decimal("1E+2"), "100"),
        (Decimal("10.50"), "10.5"),
        (-0.0, "0"),
        (2**70, "1180591620717411303424"),
        (["A-1"], "A-1"),
        (['é"', 7], '["é\\"","7"]'),
    ],
)
def test_keys_as_text(value, text):
    assert identity.key_text(value, "the key") == text


def test_a_payloads_fingerprint():
    payload = jsonvalue.loads('{"b": [1.50, 1e30, null, "注"], "a": 18446744073709551617}')
    assert jsonvalue.fingerprint(payload).hex() == "4e30147aed603bd7f19fb203c1b8a814"


def test_the_keys_scopes_lanes_and_steps_of_the_ready_made_handlers():
    """A key and a scope are parts of an id, and a step's name is a part of its external key."""
    sections = yaml.safe_load(Path(__file__).with_name("plugins.yaml").read_text())
    catalog = load(["onceward_handlers.entries"], Configuration(sections), installed=False)
    assert {
        type: (it._rule.key, it._rule.scope, it._rule.lane, *catalog._effects[type])
        for type, it in catalog.handlers.items()
    }.items() >= {
        "calendar.event.book": (("reference",), (), "", "booking"),
        "contacts.contact.save": (("reference",), ("contact",), "", "card"),
        "email.message.send": (("reference",), (), "", "message"),
        "my.call": (("ticket",), (), "", "request"),
        "my.form": (("ticket",), (), "account", "submit"),
        "my.hook": (("invoice",), (), "", "deliver"),
        "my.steps": (("order",), (), "", "debit"),
        "my_tool": (("reference",), (), "", "call"),
        "sms.message.send": (("reference",), (), "", "message"),
        "stripe.payment.create": (("reference",), (), "", "payment"),
        "stripe.refund.create": (("reference",), (), "", "refund"),
    }.items()
