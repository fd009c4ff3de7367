"""Every setting as a flag, generated from the settings' model."""

import functools
from collections.abc import Callable
from typing import Any, Literal, get_args, get_origin

import click
from pydantic.fields import FieldInfo

from onceward.observe.logs import configure_logs
from onceward.settings.load import flag_of, load_settings
from onceward.settings.model import Settings, by_section

CONNECTION = (
    "config",
    "namespace",
    "kafka",
    "redis",
    "durability",
    "embedded",
    "data_dir",
    "data_key_file",
)
_USUAL = (*CONNECTION, "handlers", "plugins", "http")

Command = Callable[..., Any]


class WithAllSettings(click.Command):
    """Its help lists the flags that most runs need, and then the others by subject."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections = by_section()
        title_of = {name: title for title in sections for name in sections[title]}
        rows: dict[str, list[tuple[str, str]]] = {title: [] for title in ("Options", *sections)}
        for parameter in self.get_params(ctx):
            name = (parameter.name or "").removeprefix("setting_")
            title = "Options" if name in _USUAL else title_of.get(name, "Options")
            if row := parameter.get_help_record(ctx):
                rows[title].append(row)
        for title in filter(rows.get, rows):
            with formatter.section(title):
                formatter.write_dl(rows[title])


def with_settings(*shown: str) -> Callable[[Command], Command]:
    """Give a command a `settings` argument. It takes every flag, and its help lists `shown`.

    With none named, the help lists them all.
    """

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**arguments: Any) -> Any:
            flags = {name: arguments.pop(f"setting_{name}") for name in Settings.model_fields}
            settings = load_settings(
                {name: it for name, it in flags.items() if it not in (None, ())}
            )
            configure_logs(settings)
            return command(settings=settings, **arguments)

        names = dict.fromkeys([*_USUAL, *Settings.model_fields])
        decorated: Command = run
        for name in reversed(names):
            hidden = bool(shown) and name not in shown
            decorated = _option(name, Settings.model_fields[name], hidden)(decorated)
        return decorated

    return decorate


def _option(name: str, field: FieldInfo, hidden: bool) -> Callable[[Command], Command]:
    flag, kind, default = flag_of(name), field.annotation, field.default
    text = field.description or ""
    if default not in (None, (), {}, False):
        text += f" [default: {','.join(default) if isinstance(default, tuple) else default}]"
    extra: dict[str, Any] = {"metavar": "JSON" if get_origin(kind) is dict else "VALUE"}
    if kind is bool:
        flag, extra = f"{flag}/--no-{flag[2:]}", {"default": None}
    elif get_origin(kind) is tuple:
        extra["multiple"] = True
    elif get_origin(kind) is Literal:
        extra = {"type": click.Choice(get_args(kind))}
    return click.option(flag, f"setting_{name}", help=text, hidden=hidden, **extra)
