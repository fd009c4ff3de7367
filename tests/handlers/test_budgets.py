"""Budgets in each handler's configuration. The server counts."""

import pytest

from onceward.errors import SetupError
from tests.handlers import cases, test_mcp
from tests.handlers.servers.tickets_mcp import Tickets
from tests.handlers.test_configuration import CALL, catalog, secrets_of_the_docs  # noqa: F401


def declare(case, budgets):
    section = case.section
    if case.plugin == "stripe":
        section[f"{case.type.split('.')[1]}_budgets"] = budgets
    elif case.plugin in ("http", "webhook", "browser", "remote"):
        (provider,) = section.values()
        action = provider["actions"][case.type]
        (action["steps"][0] if case.plugin == "remote" else action)["budgets"] = budgets
    else:
        section["budgets"] = budgets


@pytest.mark.servers
@pytest.mark.parametrize(
    "make", [it for it in cases.SERVER_OF if "dedup" not in it.__name__], ids=lambda it: it.__name__
)
async def test_a_handler_sends_nothing_past_its_budget(make, request):
    case = make(request.getfixturevalue(cases.SERVER_OF[make]))
    payload = case.fresh()
    field = next(iter(payload))
    declare(case, [{"name": f"of ${{data.{field}}}", "amount": 2.5, "limit": 2}])
    action = await case.run(payload)
    reason = f"2.5 more would exceed the budget 'of {payload[field]}', whose limit is 2"
    assert (action.state, action.reason, action.effects) == ("failed", reason, [])
    assert not case.count(payload)


@pytest.mark.servers
async def test_the_documented_stripe_budgets_cap_a_customers_payments(stripe):
    case = cases.payment(stripe)
    text = cases.documented("../limits", "yaml")[-1]
    case.section = cases.yaml.safe_load(text)["plugins"]["stripe"] | case.section
    first = case.fresh(amount=30_000)
    expected = [("succeeded", 1), ("failed", 1), ("succeeded", 2)]
    async with case.sidecar() as sidecar:
        for n, amount in enumerate([30_000, 20_001, 20_000]):
            payload = first | {"reference": f"{first['reference']}-{n}", "amount": amount}
            action = await sidecar.run(await sidecar.submit(case.type, payload))
            assert (action.state, case.count(payload)) == expected[n]


@pytest.mark.slow
async def test_a_wrapped_tool_takes_its_amount_from_an_argument(tmp_path):
    tickets, budgets = Tickets(tmp_path), [{"name": "all", "amount": "${data.title}", "limit": 0.3}]
    titles = {
        "0.1": "",
        "0.2": "",
        "0.01": "exceed",
        "-1": "0 or more",
        "x": "number",
        "": "required",
    }
    async with test_mcp.sidecar(tickets, budgets=budgets) as running:
        for n, (title, why) in enumerate(titles.items()):
            action = await test_mcp.create(running, title, f"A-{n}")
            assert action.state == ("failed" if why else "succeeded")
            assert why in action.reason
    assert tickets.ledger == ["A-0", "A-1"]


@pytest.mark.parametrize(
    ("budgets", "said"),
    [
        ([{"name": "${data.customer}", "limit": 1}], "budgets uses ..data.customer"),
        ([{"name": "${key}", "limit": 1}], "no two effects share"),
        ([{"name": "a"}], "limit: Field required"),
        ([{"name": "a", "limit": -1}], "limit must be 0 or more"),
        ([{"name": "a", "limit": 1, "amount": "many"}], "must be a number"),
        ([{"name": "a", "limit": 1, "amount": "1${data.title}"}], "one placeholder"),
        ([{"name": "a", "limit": 1, "per": 0}], "per must be more than 0"),
        ([{"name": "a", "limit": 1}, {"name": "a", "limit": 2}], "two limits"),
    ],
)
def test_a_mistake_stops_the_start(budgets, said):
    with pytest.raises(SetupError, match=f"onceward.yaml: plugins.http.*{said}"):
        catalog("http", f"{CALL}/budgets", budgets)
