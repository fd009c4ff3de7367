from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, Literal

import pytest
from pydantic import BaseModel, ConfigDict, Field, SecretStr, computed_field, field_validator

from onceward.errors import BadInput
from onceward.shapes import Shape

LONG = "0.12345678901234567890123456789012345"
NOON = datetime(2026, 1, 2, 12, tzinfo=UTC)


class Order(BaseModel):
    order_id: str = Field(alias="orderId")
    amount: Decimal = Decimal(0)
    count: int = 0
    ratio: float = 0
    tags: set[str] = set()


class Strict(BaseModel):
    model_config = ConfigDict(strict=True)
    at: datetime
    amount: Decimal
    pair: tuple[int, int]


class Lopsided(BaseModel):
    model_config = ConfigDict(extra="forbid")
    name: str = Field(validation_alias="in", serialization_alias="out")

    @computed_field
    def shout(self) -> str:
        return self.name.upper()


class Tree(BaseModel):
    type: Literal["tree"] = "tree"
    default: Decimal = Decimal(0)
    children: list["Tree"] = []


@dataclass(frozen=True)
class Line:
    sku: str
    price: Decimal


@pytest.mark.parametrize("text", [LONG, "10.50", "10.0", "19.99", "1E+30", "7", "9" * 40])
def test_a_decimal_field_gets_the_number_as_written(text):
    order = Shape(Order).load(f'{{"orderId":"a","amount":{text},"ratio":0.50}}'.encode())
    assert str(order.amount) == text
    assert repr(order.ratio) == "0.5"


@pytest.mark.parametrize("text", ["9" * 40, "9007199254740993.0", "1.2345678901234567e18"])
def test_an_int_field_gets_the_exact_number(text):
    assert Shape(int).load(text.encode()) == Decimal(text)


@pytest.mark.parametrize(("annotation", "raw"), [(int, b"1.00000000000000001"), (float, b"1e400")])
def test_a_number_is_not_bent_to_fit(annotation, raw):
    with pytest.raises(BadInput):
        Shape(annotation).load(raw)


def test_untyped_numbers_are_floats_unless_that_changes_them():
    loaded = Shape(dict).load(f'{{"a":0.10,"b":{LONG},"c":{2**80}}}'.encode())
    assert loaded == {"a": 0.1, "b": Decimal(LONG), "c": 2**80}


@pytest.mark.parametrize("amount", ["1.5", LONG])
def test_a_strict_model_stays_strict_and_reads_dates(amount):
    raw = f'{{"at":"2026-01-02T12:00:00Z","amount":{amount},"pair":[1,2]}}'.encode()
    assert Shape(Strict).load(raw) == Strict(at=NOON, amount=Decimal(amount), pair=(1, 2))
    with pytest.raises(BadInput, match=r"pair\.0"):
        Shape(Strict).load(raw.replace(b"[1", b'["1"'))


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Order, Order(orderId="é", amount=Decimal(LONG), count=2**70, ratio=0.1, tags={"b", "a"})),
        (Strict, Strict(at=NOON, amount=Decimal("10.50"), pair=(1, 2))),
        (Lopsided, Lopsided(**{"in": "x"})),
        (Tree, Tree(children=[Tree(default=Decimal(LONG))])),
        (list[Line], [Line("a", Decimal("0.10"))]),
        (dict, {"a": [Decimal("0.1"), 0.1, Decimal(LONG), Decimal("1E-7")], "b": None}),
        (Any, Decimal("19.99")),
        (set[Decimal], {Decimal("0.1"), Decimal(LONG)}),
        (set[Line], {Line("a", Decimal("0.10")), Line("b", Decimal(LONG))}),
        (dict[int, datetime], {1: NOON}),
        (tuple[int, Any], (1, 6.107365050832343e16)),
        (None, None),
        (list, []),
    ],
)
def test_what_is_dumped_loads_back_equal(annotation, value):
    shape = Shape(annotation)
    assert shape.load(shape.dump(value)) == value


def test_dumps_use_aliases_numbers_and_sorted_sets():
    order = Order(orderId="a", amount=Decimal("10.50"), ratio=0.5, tags=set("edcba"))
    assert Shape(Order).dump(order) == (
        b'{"orderId":"a","amount":10.50,"count":0,"ratio":0.5,"tags":["a","b","c","d","e"]}'
    )
    assert Shape(Any).dump({frozenset("cba"), frozenset("zyx")}) == b'[["a","b","c"],["x","y","z"]]'


@pytest.mark.parametrize(
    ("annotation", "value", "cause"),
    [
        (dict, {"a": [float("nan")]}, "NaN"),
        (float, float("inf"), "infinite"),
        (Any, {float("nan")}, "NaN"),
        (Any, Decimal("NaN"), "NaN"),
        (Any, object(), "object"),
        (dict, {1: "a", "1": "b"}, "two keys"),
        (SecretStr, SecretStr("hunter2"), "secret"),
        (int, "hunter2", "int"),
        (dict, None, "object"),
        (Line, Line(None, Decimal(1)), "sku"),
    ],
)
def test_what_cannot_be_stored_is_refused(annotation, value, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        Shape(annotation).dump(value)
    assert "hunter2" not in str(caught.value)


def test_errors_name_each_field_and_no_value():
    class Login(BaseModel):
        user: str
        pin: int
        word: str

        @field_validator("word")
        @classmethod
        def refuse(cls, word):
            raise ValueError(f"too weak: {word}")

    with pytest.raises(BadInput, match=r"user: .*pin: .*word: .*too weak") as caught:
        Shape(Login).load(b'{"pin":"hunter2","word":"hunter2"}')
    assert caught.value.code == "invalid_payload"
    assert "hunter2" not in str(caught.value)


def test_json_names_follow_aliases():
    assert Shape(Order).json_name("order_id") == Shape(Order).json_name("orderId") == "orderId"
    assert Shape(Lopsided).json_name("name") == "in"
    assert Shape(Line | None).json_name("sku") == "sku"
    assert Shape(Tree).json_name("children") == "children"
    assert Shape(dict).json_name("anything") == "anything"
    assert Shape(Order).schema()["required"] == ["orderId"]
    for annotation in (Order, Line, Tree, int):
        with pytest.raises(KeyError):
            Shape(annotation).json_name("absent")
