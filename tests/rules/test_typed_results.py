"""A result as a person types it."""

from decimal import Decimal
from typing import Any

import pytest
from pydantic import BaseModel, Field

from onceward.errors import BadInput
from onceward.outline import outline_of
from onceward.runtime.results import fields_of, read_fields
from onceward.shapes import Shape


class Card(BaseModel):
    last4: str


class Charge(BaseModel):
    id: str = Field(alias="chargeId")
    amount: Decimal
    card: Card
    paid: bool
    failure: str | None
    tags: list[str] = []


def outline(annotation):
    return outline_of(Shape(annotation).core_schema)


@pytest.mark.parametrize(
    ("annotation", "text", "value"),
    [
        (str, " ch_1 ", "ch_1"),
        (str, '"ch_1"', "ch_1"),
        (str, "1e3", "1e3"),
        (str, "null", "null"),
        (str, "[draft]", "[draft]"),
        (str, '"{draft}"', "{draft}"),
        (str | None, "", None),
        (int, "7", 7),
        (int | str, "ch_7", "ch_7"),
        (Any, "ch_1", "ch_1"),
        (Any, '{"id": 1}', {"id": 1}),
        (Charge | None, "", None),
        (None, "", None),
    ],
)
def test_a_whole_result(annotation, text, value):
    assert read_fields(outline(annotation), {"result": text} if text else {}) == value


@pytest.mark.parametrize("pinned", [outline(Any), outline(dict), None])
def test_broken_json_is_not_taken_for_text(pinned):
    with pytest.raises(BadInput, match="must be JSON"):
        read_fields(pinned, {"result": "{id: 7"})


@pytest.mark.parametrize("text", ['{"id": "ch_1"}', "{id: ch_1}", '["ch_1"]', '[{"id": 1}]'])
@pytest.mark.parametrize("annotation", [str, str | None, int | str])
def test_an_object_or_a_list_is_not_taken_for_text(annotation, text):
    with pytest.raises(BadInput, match="give the bare value"):
        read_fields(outline(annotation), {"result": text})


@pytest.mark.parametrize("annotation", [Charge, Charge | None])
def test_a_record_has_a_field_for_each_member(annotation):
    fields = fields_of(outline(annotation))
    names = ["chargeId", "amount", "card.last4", "paid", "failure", "tags"]
    assert [it.name for it in fields] == [f"result.{it}" for it in names]
    assert [it.optional for it in fields] == [False] * 4 + [True] * 2
    assert fields[3].choices == ["true", "false"]
    typed = dict(zip([it.name for it in fields], ["1", "12.50", "4242", "true"], strict=False))
    result = read_fields(outline(annotation), typed)
    assert str(result.pop("amount")) == "12.50"
    assert result == {"chargeId": "1", "card": {"last4": "4242"}, "paid": True, "failure": None}
