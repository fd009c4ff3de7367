"""Importing plugins from the `onceward.handlers` entry points and from `--handlers`."""

import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType

from onceward.errors import SetupError
from onceward.plugins.catalog import DECLARED, Catalog, Declared
from onceward.plugins.configured import Configuration
from onceward.secrets import describe


def load(names: Sequence[str], configuration: Configuration, installed: bool = True) -> Catalog:
    """Each name is a module, `module:handler`, or the path of a Python file."""
    declared: list[Declared] = []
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
    things = vars(source).values() if isinstance(source, ModuleType) else [source]
    return [thing for thing in things if isinstance(thing, DECLARED)]


def _declared_by(origin: str, load: Callable[[], object]) -> Iterator[Declared]:
    try:
        loaded = load()
    except (Exception, SystemExit) as error:
        raise SetupError(f"cannot load {origin}: {describe(error)}") from error
    if not (declared := declared_in(loaded)):
        raise SetupError(f"{origin} declares no @handler, @verifier or @plugin")
    yield from declared
