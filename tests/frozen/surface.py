"""The public surface, as lines. `python -m tests.frozen.surface` adds new ones to surface/."""

import dataclasses
import inspect
import json
import re
from importlib import import_module
from importlib.metadata import distribution
from pathlib import Path

import click
from prometheus_client import CollectorRegistry

from onceward.cli.main import main
from onceward.observe.instruments import Instruments
from onceward.settings.model import Settings

FOLDER = Path(__file__).with_name("surface")
ROOT = Path(__file__).parents[2]

MODULES = (
    *("onceward", "onceward.checks", "onceward.verify", "onceward.testing", "onceward.client"),
    *(f"onceward.client.{it}" for it in ("langgraph", "openai_agents", "pydantic_ai")),
)
MADE_BY_DECORATORS = {"Effect", "Handler", "Receiver", "Resource", "Verifier"}


def python():
    for module in map(import_module, MODULES):
        for name in module.__all__:
            yield from _described(f"{module.__name__}.{name}", getattr(module, name))
    yield from (f"onceward.errors.{it}" for it in ("OncewardError", "BadInput", "SetupError"))
    for entry in distribution("onceward").entry_points:
        yield f"entry point {entry.group}: {entry.name}"
    for extra in distribution("onceward").metadata.get_all("Provides-Extra"):
        yield f"extra {extra}"


def _described(name, thing):
    yield name
    if inspect.isfunction(thing):
        yield from _parameters(name, thing)
    elif inspect.isclass(thing):
        members = {key: it for key, it in vars(thing).items() if not key.startswith("_")}
        if dataclasses.is_dataclass(thing):
            members |= {field.name: None for field in dataclasses.fields(thing)}
        for key, member in members.items():
            yield from _described(f"{name}.{key}", member if inspect.isfunction(member) else None)
        protocol = getattr(thing, "_is_protocol", False)
        built = not protocol and thing.__name__ not in MADE_BY_DECORATORS
        if built and inspect.isfunction(thing.__init__):
            yield from _parameters(name, thing.__init__)


def _parameters(name, function):
    if inspect.iscoroutinefunction(function):
        yield f"{name} is awaited"
    for place, it in enumerate(inspect.signature(function).parameters.values()):
        if it.name != "self":
            placed = it.kind in (it.POSITIONAL_ONLY, it.POSITIONAL_OR_KEYWORD)
            where = f"at {place}" if placed else it.kind.description
            default = "" if it.default is it.empty else f" = {it.default!r}"
            yield f"{name}({it.name} {where}{re.sub(' at 0x[0-9a-f]+', '', default)})"


def commands(command=main, name="onceward"):
    yield name
    for parameter in command.params:
        if not parameter.name.startswith("setting_"):
            needed = " (required)" if parameter.required else ""
            yield from (f"{name} {it}{needed}" for it in parameter.opts + parameter.secondary_opts)
    if isinstance(command, click.Group):
        context = click.Context(command)
        for child in command.list_commands(context):
            yield from commands(command.get_command(context, child), f"{name} {child}")


def settings():
    schema = Settings.model_json_schema()
    return _paths(schema, "settings", schema)


def routes():
    spec = json.loads((ROOT / "schemas/openapi.json").read_text())
    for path, item in spec["paths"].items():
        for method, operation in item.items():
            route = f"{method.upper()} {path}"
            yield from (
                f"{route} {it['in']} {it['name']}" for it in operation.get("parameters", ())
            )
            yield from (f"{route} {status}" for status in operation["responses"])
    for name, schema in spec["components"]["schemas"].items():
        yield from _paths(schema, name, None)


def events():
    for path in sorted(ROOT.glob("schemas/*/*.json")):
        schema = json.loads(path.read_text())
        yield from _paths(schema, f"{path.parent.name}/{path.name.split('.')[0]}", schema)


def metrics():
    Instruments(registry := CollectorRegistry())
    for collector, names in registry._collector_to_names.items():
        labels = ",".join(getattr(collector, "_labelnames", ()))
        yield from (f"{it}{{{labels}}}" for it in names if not it.endswith("_created"))


def chart():
    schema = json.loads((ROOT / "helm/onceward/values.schema.json").read_text())
    yield from _paths(schema, "values", None)
    shared = (ROOT / "helm/onceward/templates/_sidecar.tpl").read_text()
    yield from (f"template {it}" for it in re.findall(r'define "([^"]+)"', shared))


def _paths(schema, path, root, depth=0):
    """Each field, and each value of an enumeration. References are followed if there is a root."""
    if not isinstance(schema, dict) or depth > 12:
        return
    yield path
    yield from (f"{path} = {value}" for value in schema.get("enum", ()))
    inside = [(it, path) for name in ("anyOf", "oneOf", "allOf") for it in schema.get(name, ())]
    inside += [(it, f"{path}.{name}") for name, it in schema.get("properties", {}).items()]
    inside += [
        (schema.get("items"), f"{path}[]"),
        (schema.get("additionalProperties"), f"{path}.*"),
    ]
    if root and "$ref" in schema:
        inside.append((root["$defs"][schema["$ref"].rsplit("/")[-1]], path))
    for child, name in inside:
        yield from _paths(child, name, root, depth + 1)


PARTS = {it.__name__: it for it in (python, commands, settings, routes, events, metrics, chart)}


def recorded(part):
    path = FOLDER / f"{part}.txt"
    return set(path.read_text().splitlines()) if path.exists() else set()


if __name__ == "__main__":
    for part, lines in PARTS.items():
        everything = sorted(recorded(part) | set(lines()))
        (FOLDER / f"{part}.txt").write_text("\n".join(everything) + "\n")
