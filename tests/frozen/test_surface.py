import click
import pytest

from tests.frozen import commands, names
from tests.frozen.schemas import fields
from tests.frozen.surface import PARTS, recorded


@pytest.mark.parametrize(
    "part", [pytest.param(it, marks=pytest.mark.slow if it == "outputs" else ()) for it in PARTS]
)
def test_the_public_surface_is_as_recorded(part):
    now, promised = set(PARTS[part]()), recorded(part)
    assert sorted(promised - now) == [], "users rely on these, so they must stay"
    assert sorted(now - promised) == [], "to promise these for good: python -m tests.frozen.surface"


def function(it):
    return set(names.described("f", it))


def flags(**declared):
    options = [click.Option([f"--{name}"], **it) for name, it in declared.items()]
    return set(commands._described(click.Command("c", params=options), "c"))


def schema(*required, written=True, **types):
    properties = {name: {"type": it} for name, it in types.items()}
    whole = {"type": "object", "properties": properties, "required": required}
    return set(fields(whole, "s", written=written))


@pytest.mark.parametrize(
    ("before", "compatible", "breaking"),
    [
        (
            function(lambda a, b=1: 0),
            [function(lambda a, b=1, *, c=2: 0)],
            [
                function(lambda a: 0),
                function(lambda a, b=2: 0),
                function(lambda a, *, b=1: 0),
                function(lambda a, b=1, *, c: 0),
            ],
        ),
        (
            flags(a={"multiple": True}),
            [flags(a={"multiple": True}, b={})],
            [
                flags(a={}),
                flags(a={"multiple": True, "type": int}),
                flags(a={"multiple": True}, b={"required": True}),
            ],
        ),
        (
            schema(a="string"),
            [schema(a=["string", "integer"], b="string")],
            [schema(a="integer"), schema("a", a="string"), schema("b", a="string", b="string")],
        ),
        (
            schema("a", a="string", written=False),
            [schema("a", "b", a="string", b="string", written=False)],
            [schema(a="string", written=False)],
        ),
    ],
    ids=["function", "command", "written", "read"],
)
def test_only_an_incompatible_change_loses_a_line(before, compatible, breaking):
    assert all(before <= after for after in compatible)
    assert all(before - after for after in breaking)
