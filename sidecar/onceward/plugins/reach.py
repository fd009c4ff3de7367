"""Finding the effects and resources that a plugin's code refers to, without running it."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from onceward.plugins.effects import Effect
from onceward.plugins.resources import Resource

_MAX_OBJECTS = 20_000


def reachable(
    roots: Iterable[object], attributes: bool = False
) -> list[Effect[Any, Any] | Resource[Any]]:
    """Follow names, closures and containers. A resource comes after those that it uses.

    With `attributes`, follow dotted names of any length, through any object.
    """
    found: list[Effect[Any, Any] | Resource[Any]] = []
    seen: dict[int, object] = {}

    def visit(thing: object, depth: int) -> None:
        if id(thing) in seen or depth > 12 or len(seen) > _MAX_OBJECTS:
            return
        seen[id(thing)] = thing
        declared = thing if isinstance(thing, Effect | Resource) else None
        for referred in _referred_by(thing, attributes):
            visit(referred, 0 if declared else depth + 1)
        if declared:
            found.append(declared)

    for root in roots:
        visit(root, 0)
    return found


def _referred_by(thing: object, attributes: bool) -> Iterator[object]:
    if isinstance(thing, Effect):
        yield from (thing._send, thing._lookup, thing._poll, thing._check, thing._undo)
    elif isinstance(thing, Resource):
        yield thing._function
    elif isinstance(thing, FunctionType):
        yield from _used_by(thing, attributes)
    elif isinstance(thing, MethodType):
        yield from (thing.__func__, *getattr(thing.__self__, "__dict__", {}).values())
    elif isinstance(thing, partial):
        yield from (thing.func, *thing.args, *thing.keywords.values())
    elif isinstance(thing, dict | list | tuple) and len(thing) <= 256:
        yield from list(thing.values() if isinstance(thing, dict) else thing)


def _used_by(function: FunctionType, attributes: bool) -> Iterator[object]:
    names = list(_names(function.__code__))
    values = [function.__globals__[name] for name in names if name in function.__globals__]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            values.append(cell.cell_contents)
    for value in values:
        yield value
        if isinstance(value, ModuleType | type):
            yield from (vars(value)[name] for name in names if name in vars(value))
    seen = set(map(id, values))
    for value in values if attributes else ():  # It grows meanwhile.
        with suppress(AttributeError):
            own = object.__getattribute__(value, "__dict__")
            held = [own[name] for name in names if name in own and id(own[name]) not in seen]
            values += held
            seen.update(map(id, held))
            yield from (it for it in held if isinstance(it, Effect | dict | list | tuple))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
