"""An answer that lacks the declared type proves nothing (R17)."""

from typing import Annotated

import pytest
from pydantic import BaseModel, Field

from onceward import effect
from tests.rules.test_handlers import outcome, performing


class Charge(BaseModel):
    id: str


ODD = [
    (Charge, {"error": "sign in"}),
    (Charge, None),
    (dict, object()),
    (Annotated[str, Field(min_length=1)], ""),
]


@pytest.mark.parametrize(("declared", "odd"), ODD)
async def test_a_result_of_another_type_leaves_the_effect_open(declared, odd):
    @effect(timeout=5, settle=0)
    async def charge(key: str, request) -> declared:
        return odd

    action = await outcome(performing(charge))
    assert (action.state, action.effects[0]["state"]) == ("unknown", "open")
    assert "its result does not fit the declared type" in str(action.history)


async def test_only_the_declared_fields_of_an_answer_are_kept():
    @effect(timeout=5, settle=0)
    async def charge(key: str, request) -> Charge:
        return {"id": "c1", "client_secret": "s3cr3t"}

    action = await outcome(performing(charge))
    assert action.receipt["effects"][0]["result"] == {"id": "c1"}


@pytest.mark.parametrize("applied", [True, False])
async def test_the_lookup_decides_after_such_a_result(applied):
    ledger, answers = [], [{"error": "sign in"}]

    @effect(timeout=5, settle=0)
    async def charge(key: str, request) -> Charge:
        if applied or not answers:
            ledger.append({"id": "c1"})
        return answers.pop() if answers else ledger[0]

    charge.lookup(lambda key, request: ledger)
    assert ((await outcome(performing(charge))).result, len(ledger)) == ([{"id": "c1"}], 1)


@pytest.mark.parametrize(
    ("matches", "said"),
    [
        ([{"error": "sign in"}], "a match does not fit"),
        ([{"id": "c1"}, "next"], "a match does not fit"),
        ([{"id": "c" * 300_000}], "there is a match, but its result is larger"),
    ],
)
async def test_a_match_that_cannot_be_the_result_is_no_evidence(matches, said):
    sends = []

    @effect(timeout=5, settle=0)
    async def charge(key: str, request) -> Charge | None:
        sends.append(key)
        raise TimeoutError

    charge.lookup(lambda key, request: matches)
    action = await outcome(performing(charge), reconcile_budget=10)
    assert (action.state, action.effects[0]["state"], len(sends)) == ("unknown", "open", 1)
    assert said in action.reason
