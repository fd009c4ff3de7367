"""Offering a server's tools: each write as an action, and each read as it is."""

import json
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any

from jsonschema import exceptions, validators
from referencing import Registry

from onceward import Handler, NotApplied, Resource, Tool, effect, resource
from onceward_handlers.common import template
from onceward_handlers.common.actions import Payload, cap
from onceward_handlers.common.config import by_provider
from onceward_handlers.common.web import to_json
from onceward_handlers.mcp.answers import ToolAnswer, find
from onceward_handlers.mcp.config import AnyServer, Server, Write
from onceward_handlers.mcp.link import Json, Link, Unreachable

Tools = dict[str, Json]
"""A server's definitions by name, as it last listed them."""

_SOME_KEY = "0" * 32
log = logging.getLogger("onceward.mcp")


def build(section: Any) -> Iterator[Handler | Tool]:
    servers: dict[str, Server] = by_provider(AnyServer, section)
    offered: dict[str, str] = {}
    for name, server in servers.items():
        tools: Tools = {}
        link = _link(name, server, tools)
        for tool, write in server.tools.items():
            type = server.prefix + tool
            if offered.setdefault(type, name) != name:
                raise ValueError(f"{offered[type]} and {name} both offer {type}; give one a prefix")
            if write:
                yield from _write(type, tool, write, link, tools)
            else:
                yield _read(type, tool, link, tools)


def _link(name: str, server: Server, tools: Tools) -> Resource[Link]:
    checked, last_warning = False, ""

    async def connect() -> AsyncIterator[Link]:
        nonlocal checked, last_warning
        link = Link(name, server, tools)
        try:
            async with link.session():
                # Later, a tool that has changed holds up only its own actions.
                problem = "" if checked else _declaration_error(server, tools)
                if not problem:
                    checked, last_warning = True, ""
                    yield link
                    return
        except Unreachable as error:
            if server.command:
                raise
            # Another's outage must neither stop this sidecar nor make it unready.
            checked, link.unavailable = True, str(error)
            if last_warning != link.unavailable:
                log.warning("%s", last_warning := link.unavailable)
            yield link
            return
        raise ValueError(problem)

    made = resource(connect)
    made.name = name
    made.alive(Link.is_alive)
    return made


def _declaration_error(server: Server, tools: Tools) -> str:
    for name, write in server.tools.items():
        uses = {name: [*write.named(), *write.arguments] if write else []}
        if write and write.lookup:
            uses[write.lookup.tool] = list(write.lookup.arguments)
        for tool, arguments in uses.items():
            if tool not in tools:
                return f"the server has no tool {tool}; it has: {', '.join(tools)}"
            if problem := _unknown(tool, arguments, tools[tool]["inputSchema"]):
                return problem
    return ""


def _read(type: str, tool: str, link: Resource[Link], tools: Tools) -> Tool:
    def define() -> Json | None:
        return (it := tools.get(tool)) and it | {"name": type}

    async def read(arguments: Json) -> Json:
        return await link().call(tool, _with_floats(arguments))

    return Tool(type, define, read=read)


def _write(
    type: str, tool: str, write: Write, link: Resource[Link], tools: Tools
) -> Iterator[Handler | Tool]:
    def arguments_of(payload: Payload, key: str) -> Json:
        filled = template.fill_json(write.arguments, template.values_of(payload, key))
        given = {name: it for name, it in payload.items() if name not in write.arguments}
        return _with_floats(given | filled)

    def define() -> Json | None:
        if not (it := tools.get(tool)):
            return None
        schema = dict(it["inputSchema"])
        if write.fixed:
            listed, required = schema.get("properties", {}), schema.get("required", ())
            schema["properties"] = {n: p for n, p in listed.items() if n not in write.fixed}
            schema["required"] = [name for name in required if name not in write.fixed]
        return it | {"name": type, "inputSchema": schema}

    def check(payload: Payload) -> None:
        arguments = arguments_of(payload, _SOME_KEY)
        if offered := define():
            as_given = _schema_error(_with_floats(payload), offered["inputSchema"])
            if problem := as_given or _schema_error(arguments, tools[tool]["inputSchema"]):
                raise ValueError(problem)
        if write.lookup:  # What cannot be looked up must not be sent.
            for name in template.names_in(write.lookup.model_dump()):
                if name not in template.values_of(payload):
                    raise ValueError(f"{name.removeprefix('data.')} is required")

    @effect(name="call", provider=link.name, **write.terms())
    @write.takes_payload
    async def send(key: str, payload: Payload) -> Any:
        schema = link().schema(tool)
        try:
            arguments = arguments_of(payload, key)
        except ValueError as error:
            raise NotApplied(str(error)) from None
        relied_on = [*write.named(), *write.arguments]
        if problem := _unknown(tool, relied_on, schema) or _schema_error(arguments, schema):
            raise NotApplied(f"the call does not fit the tool's present schema: {problem}")
        answer = ToolAnswer(await link().write(tool, arguments, write.timeout))
        return answer.result(write, template.values_of(payload, key))

    if lookup := write.lookup:

        @send.lookup(proves_absence=lookup.proves_absence)
        async def look_up(key: str, payload: Payload) -> list[Any]:
            async def ask(arguments: Json) -> ToolAnswer:
                if problem := _unknown(lookup.tool, list(arguments), link().schema(lookup.tool)):
                    raise ValueError(problem)  # The server would ignore it.
                return ToolAnswer(await link().call(lookup.tool, _with_floats(arguments)))

            return await find(write, template.values_of(payload, key), ask)

    cap(send, write.budgets, None)
    yield write.declare(type, send.as_handler(), uses=[link])
    yield Tool(type, define, check=check)


def _unknown(tool: str, arguments: list[str], schema: Json) -> str:
    known = schema.get("properties") or ()
    stray = [it for it in arguments if known and it not in known]
    return f"{tool} has no argument {stray[0]}; it has: {', '.join(known)}" if stray else ""


def _schema_error(arguments: Json, schema: Json) -> str:
    """It quotes no value. A schema that cannot be used here is left to the server."""
    with suppress(Exception):
        kind = validators.validator_for(schema, validators.Draft202012Validator)
        errors = kind(schema, registry=Registry()).iter_errors(arguments)  # It fetches no $ref.
        if error := exceptions.best_match(errors):
            place = ".".join(map(str, error.absolute_path)) or "the arguments"
            if error.validator in ("required", "additionalProperties"):
                return f"{place}: {error.message}"[:300]
            return f"{place}: must fit {json.dumps({error.validator: error.validator_value})}"[:300]
    return ""


def _with_floats(arguments: Json) -> Json:
    """The SDK would write a Decimal as a string."""

    def exactly(text: str) -> float:
        if Decimal(repr(number := float(text))) != Decimal(text):
            raise ValueError("a number has more digits than can be sent; round it")
        return number

    return dict(json.loads(to_json(arguments), parse_float=exactly))
