"""A payload's outline accepts what its model accepts, and refuses what the model's types refuse."""

import dataclasses
import enum
import json
import math
from datetime import date
from decimal import Decimal
from typing import Annotated, Literal, NotRequired

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    HttpUrl,
    OnErrorOmit,
    RootModel,
    field_validator,
    model_validator,
)
from typing_extensions import TypedDict

from onceward.core import jsonvalue
from onceward.errors import BadInput
from onceward.outline import outline_of, shape_of
from onceward.shapes import Shape


class Colour(enum.Enum):
    RED = "red"


class Shade(enum.Enum):
    OTHER = "other"

    @classmethod
    def _missing_(cls, value):
        return cls.OTHER


class Unbounded(BaseModel):
    a: Annotated[float, Field(gt=0, le=math.inf)]


class Line(TypedDict):
    a: Annotated[int, Field(gt=0)]
    b: NotRequired[Colour]


@dataclasses.dataclass
class Day:
    a: date
    b: list[Line] = dataclasses.field(default_factory=list)


class Closed(BaseModel):
    model_config = ConfigDict(extra="forbid", validate_by_name=True)
    c: Decimal = Field(alias="a")
    b: tuple[int, ...] | dict[str, bool] | None = None


class Strict(BaseModel):
    model_config = ConfigDict(strict=True)
    a: int = Field(validation_alias=AliasChoices("a", "c"))
    b: Annotated[str, Field(pattern="^r", max_length=3)] = "red"


class Cat(BaseModel):
    a: Literal["red"]
    b: set[int]


class Dog(BaseModel):
    a: Literal[1, 2]


class Tree(BaseModel):
    a: int
    b: list["Tree"] = []


class Lenient(BaseModel):
    a: Annotated[int, BeforeValidator(lambda value: len(str(value)))]
    b: list[OnErrorOmit[int]] | HttpUrl = []

    @field_validator("a")
    @classmethod
    def _small(cls, value):
        assert value < 5
        return value


class Renaming(BaseModel):
    a: int

    @model_validator(mode="before")
    @classmethod
    def _anything(cls, value):
        return {"a": 1}


EXACT = [
    Line,
    Day,
    Closed,
    Strict,
    Unbounded,
    Annotated[Cat | Dog, Field(discriminator="a")],
    RootModel[list[int]],
]
SCALARS = st.sampled_from([None, True, 0, 1, 2.5, "1", "red", "rust", "2030-01-31", 10**30])
NAMES = st.sampled_from("abc")
VALUES = st.recursive(SCALARS, lambda it: st.lists(it, max_size=2) | st.dictionaries(NAMES, it))
PAYLOADS = st.fixed_dictionaries({"a": SCALARS}, optional={"b": VALUES, "c": SCALARS}) | VALUES


def shapes(model):
    own = Shape(model)
    return own, shape_of(json.loads(msgspec.json.encode(outline_of(own.core_schema))))


def accepts(shape, payload):
    try:
        shape.load(jsonvalue.dumps(payload))
    except BadInput:
        return False
    return True


@pytest.mark.parametrize(
    ("own", "outlined"), [shapes(it) for it in [*EXACT, Tree, Lenient, Renaming, Shade, dict]]
)
@given(payload=PAYLOADS)
def test_it_accepts_what_the_model_accepts(own, outlined, payload):
    assert accepts(outlined, payload) or not accepts(own, payload)


@pytest.mark.parametrize(("own", "outlined"), [shapes(it) for it in EXACT])
@given(payload=PAYLOADS)
def test_it_refuses_what_a_model_without_validators_refuses(own, outlined, payload):
    assert accepts(own, payload) or not accepts(outlined, payload)


def test_a_refusal_names_the_field():
    with pytest.raises(BadInput, match=r"b\.0\.a: Input should be greater than 0"):
        shapes(Day)[1].load(b'{"a": "2030-01-31", "b": [{"a": 0}]}')
