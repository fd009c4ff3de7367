"""The names that a page of a manual shows, and those among them that the code lacks."""

import ast
import inspect
import re
import shlex
from importlib import import_module
from typing import Unpack, get_args, get_origin

import click
import yaml

from onceward.api.application import ROUTES
from onceward.cli.main import main
from onceward.settings.model import Settings

_NOT_SETTINGS = [{"lifecycle"}, {"keys"}]
"""The top of the YAML examples that are a pod's spec and a keyring."""


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def missing(text):
    return {*_python(text), *_commands(text), *_settings(text), *_routes(text)}


def _python(text):
    """Imports that are not exported, and keywords that what was imported does not take."""
    imported = {}
    for source in blocks(text, "python[^\n]*"):
        # An example may end in a bare decorator.
        nodes = list(ast.walk(ast.parse(source + "def decorated(): ...")))
        for node in nodes:
            if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "onceward":
                yield from _import(node, imported)
        for node in nodes:
            if isinstance(node, ast.Call) and (it := imported.get(ast.unparse(node.func))):
                yield from _unknown_keywords(it, {it.arg for it in node.keywords} - {None})


def _import(node, imported):
    try:
        module = import_module(node.module)
    except ModuleNotFoundError:
        yield node.module
        return
    for it in node.names:
        if it.name in getattr(module, "__all__", ()):
            imported[it.asname or it.name] = getattr(module, it.name)
        else:
            yield it.name


def _unknown_keywords(function, used):
    for it in inspect.signature(function).parameters.values() if used else ():
        if get_origin(it.annotation) is Unpack:
            used -= get_args(it.annotation)[0].__annotations__.keys()
        elif it.kind is it.VAR_KEYWORD:
            return set()
        used.discard(it.name)
    return used


def _commands(text):
    text = text.replace("\\\n", " ")
    quoted = re.findall(r"`(onceward [a-z][^`\n]*)`", text)
    for line in quoted + re.findall(r"^(onceward [a-z].*)", text, re.MULTILINE):
        words, command = shlex.split(line.split(" | ")[0], comments=True)[1:], main
        path = "onceward"
        while isinstance(command, click.Group) and words:
            path += f" {words[0]}"
            command = command.get_command(click.Context(command), words.pop(0))
        if command is None:
            yield path
            continue
        known = {flag for it in command.params for flag in it.opts + it.secondary_opts}
        yield from {it.split("=")[0] for it in words if re.match("--.", it)} - known - {"--help"}


def _settings(text):
    for source in blocks(text, "yaml"):
        if (names := set(yaml.safe_load(source))) not in _NOT_SETTINGS:
            yield from names - Settings.model_fields.keys()


def _routes(text):
    patterns = [re.sub(r"\{.*?\}", "[^/]+", f"{it.method} {it.path}") for it in ROUTES]
    for route in re.findall(r"`((?:GET|POST|PUT|DELETE) /v1/[^`?\s]+)", text):
        if not any(re.fullmatch(it, route) for it in patterns):
            yield route
