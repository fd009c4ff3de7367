"""The plugins of one sidecar: importing them, and finding their effects and resources."""

import importlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AsyncExitStack, suppress
from functools import cache, partial
from importlib.metadata import entry_points
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from onceward.errors import SetupError
from onceward.plugins import actions, resources
from onceward.plugins.configured import Configuration, Plugin
from onceward.plugins.effects import Effect
from onceward.plugins.handlers import Handler
from onceward.plugins.receivers import Receiver
from onceward.plugins.resources import Resource
from onceward.plugins.tools import Tool
from onceward.plugins.verifiers import Verifier
from onceward.secrets import describe

Declared = Handler | Verifier | Receiver | Plugin | Resource[Any] | Tool
DECLARED = (Handler, Verifier, Receiver, Plugin, Resource, Tool)
Source = Declared | ModuleType | Callable[..., Any]
"""The function is an `@action`."""

_UNLISTED = ":unlisted"
"""Ends the origin of an effect that its handler does not name, and that is found in its module."""
_MAX_OBJECTS = 20_000


class Catalog:
    def __init__(
        self, declared: Iterable[Declared] = (), configuration: Configuration | None = None
    ) -> None:
        self.handlers: dict[str, Handler] = {}
        self._by_any_name: dict[str, Handler] = {}
        self.verifiers: dict[str, Verifier] = {}
        self.receivers: dict[str, Receiver] = {}
        self.tools: dict[str, Tool] = {}
        self._listed: dict[object, list[object]] = {}
        """By effect or function, the resources in the `uses=` of what it belongs to."""
        self._configuration = configuration or Configuration({})
        self._plugins: dict[str, Plugin] = {}
        self._resources: dict[Resource[Any], None] = {}
        self._effects: dict[str, dict[str, list[Effect[Any, Any]]]] = {}
        for thing in dict.fromkeys(declared):
            self._add(thing)
        if both := [it.name for it in self.tools.values() if it.read and it.name in self.handlers]:
            raise SetupError(f"{both[0]} is the name of both a read and a handler; rename one")
        known = {*self._plugins, *(resource.name for resource in self._resources)}
        if stray := sorted(set(self._configuration.sections) - known):
            raise SetupError(
                f"{self._configuration.origin}: no plugin or resource is named {stray[0]!r}; "
                f"there are: {', '.join(sorted(known)) or 'none'}"
            )

    def _add(self, thing: Declared) -> None:
        if isinstance(thing, Plugin):
            self._build(thing)
            return
        roots: list[object] = [thing]
        if isinstance(thing, Tool):
            _claim(self.tools, thing.name, thing, "offer the tool")
            roots = [thing.read]
        elif not isinstance(thing, Resource):
            roots = [thing._function, *thing._uses]
        found = reachable(roots)
        if listed := [it for it in roots[1:] if isinstance(it, Resource)]:
            found_effects = [it for it in found if isinstance(it, Effect)]
            parts = [part for it in found_effects for part in (it, *_referred_by(it, False))]
            for user in filter(None, (roots[0], *parts)):
                self._listed.setdefault(user, []).extend(listed)
        self._resources.update(dict.fromkeys(it for it in found if isinstance(it, Resource)))
        if isinstance(thing, Verifier):
            _claim(self.verifiers, thing.dependency, thing, "verify the dependency")
        elif isinstance(thing, Receiver):
            _claim(self.receivers, thing.provider, thing, "receive the callbacks of")
        elif isinstance(thing, Handler):
            _claim(self.handlers, thing.type, thing, "handle the type")
            for type in (thing.type, *filter(None, [it.type for it in thing._rule.formerly])):
                _claim(self._by_any_name, type, thing, "handle the type")
            effects = self._effects[thing.type] = {}
            for search in (found, reachable(roots, attributes=True)):
                named = set(effects)  # The wider search makes no name ambiguous.
                for it in search:
                    if isinstance(it, Effect) and it._undoes is None and it.name not in named:
                        effects.setdefault(it.name, []).append(it)
                        thing._share_renames(it)

    def _build(self, plugin: Plugin) -> None:
        if self._plugins.setdefault(plugin.name, plugin) is not plugin:
            both = (it._build.__module__ for it in (self._plugins[plugin.name], plugin))
            raise SetupError(f"two plugins are named {plugin.name}: {' and '.join(both)}")
        if plugin.name not in self._configuration.sections:
            return
        config = self._configuration.arguments(plugin.name, plugin._build)
        try:
            built = list(plugin._build(*config))
            for thing in built:
                if not isinstance(thing, DECLARED):
                    raise TypeError(f"it gave {thing!r:.80}, not a handler, verifier or receiver")
        except Exception as error:
            raise self._configuration.refusal(plugin.name, error) from error
        for thing in built:
            self._add(thing)

    def handler_of(self, types: Sequence[str]) -> Handler | None:
        """The handler that has, or formerly had, one of these names of a type."""
        for type in types:
            if type in self._by_any_name:
                return self._by_any_name[type]
        return None

    def effect(self, type: str, name: str, origin: str) -> Effect[Any, Any] | None:
        """The one effect that a stored step means. A name that could mean two means neither.

        It is sought among the effects of the step's own handler, so that no other's can settle it.
        """
        module = origin.removesuffix(_UNLISTED)
        found = self._effects[type].get(name, [])
        found = [it for it in found if not module or module in it._modules]
        if not found and module != origin and module in sys.modules:
            declared = {it for it in vars(sys.modules[module]).values() if isinstance(it, Effect)}
            found = [it for it in declared if it.name == name and module in it._modules]
        return found[0] if len(found) == 1 else None

    def origin(self, type: str, effect: Effect[Any, Any]) -> str:
        """What a step stores beside its effect's name. Refuses one that it would not find again."""
        named = self._effects[type].get(effect.name, ())
        if named == [effect]:
            return effect._modules[0]
        listed = effect in named
        origin = effect._modules[0] + ("" if listed else _UNLISTED)
        if self.effect(type, effect.name, origin) is effect:
            return origin
        if listed:
            raise LookupError(f"several effects are named {effect.name!r}; give each its own name=")
        raise LookupError(f"list the effect {effect.name!r} in the handler's uses=")

    def effects(self, type: str) -> list[Effect[Any, Any]]:
        return [it for named in self._effects[type].values() for it in named]

    def providers(self, type: str) -> list[str]:
        return sorted({it.provider for it in self.effects(type)})

    def verifier(self, dependency: str) -> Verifier | None:
        return self.verifiers.get(dependency) or self.verifiers.get(dependency.partition(":")[0])

    async def open(self, stack: AsyncExitStack) -> resources.Clients:
        """Open every resource, to be closed in reverse with the stack."""
        clients = resources.Clients(cache(lambda it: reachable([it, *self._listed.get(it, ())])))
        token = resources.opened.set(clients)
        try:
            for resource in self._resources:
                config = self._configuration.arguments(resource.name, resource._function)
                keeper = resources.Keeper(resource, config, clients)
                stack.push_async_callback(keeper.close)
                try:
                    await keeper.open()
                except resources.Dead as error:
                    raise SetupError(str(error)) from None
        finally:
            resources.opened.reset(token)
        return clients


def _claim(taken: dict[str, Any], name: str, thing: object, what: str) -> None:
    if taken.setdefault(name, thing) is not thing:
        raise SetupError(f"both {taken[name]!r} and {thing!r} {what} {name}; remove one")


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
        yield from (thing._send, thing._lookup, thing._poll, thing._check)
        yield from (thing._budgets, thing._undo)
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


def load(
    names: Sequence[str],
    configuration: Configuration,
    installed: bool = True,
    given: Sequence[Declared] = (),
) -> Catalog:
    """Each name is a module, `module:handler`, or the path of a Python file."""
    declared = list(given)
    entries = entry_points(group="onceward.handlers") if installed else ()
    for entry in sorted(entries, key=lambda entry: entry.name):
        declared += _declared_by(f"the entry point {entry.name} ({entry.value})", entry.load)
    for name in names:
        declared += _declared_by(f"--handlers {name}", partial(import_named, name))
    return Catalog(declared, configuration)


def import_named(name: str) -> object:
    """`MODULE` or `FILE.py`, or with `:NAME` one thing in it."""
    name, _, attribute = name.partition(":")
    folder = Path.cwd()
    if name.endswith(".py"):
        path = Path(name).expanduser().resolve(strict=True)
        folder, name = path.parent, path.stem
    else:
        path = None
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    module = importlib.import_module(name)
    if path and Path(module.__file__ or "").resolve() != path:
        raise ImportError(f"another module is already named {name}; rename the file")
    return getattr(module, attribute) if attribute else module


def declared_in(source: object) -> list[Declared]:
    things = [source]
    if isinstance(source, ModuleType):
        things = [*vars(source).values(), *actions.by_module.get(source.__name__, {}).values()]
    things = [
        vars(it).get("_onceward_handler") if type(it) is FunctionType else it for it in things
    ]
    return [thing for thing in things if isinstance(thing, DECLARED)]


def declared_by_all(sources: Iterable[object]) -> list[Declared]:
    declared: list[Declared] = []
    for source in sources:
        if not (found := declared_in(source)):
            raise SetupError(
                f"{source!r:.200} is no @action, @handler or @plugin, and no module that has one"
            )
        declared += found
    return declared


def _declared_by(origin: str, load: Callable[[], object]) -> Iterator[Declared]:
    try:
        loaded = load()
    except (Exception, SystemExit) as error:
        raise SetupError(f"cannot load {origin}: {describe(error)}") from error
    if not (declared := declared_in(loaded)):
        raise SetupError(f"{origin} declares no @action, @handler, @verifier or @plugin")
    yield from declared
