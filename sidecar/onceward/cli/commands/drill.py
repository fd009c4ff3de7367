import asyncio
import io
import shlex
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from itertools import islice
from pathlib import Path
from typing import Any

import click

from onceward.app.backend import load_catalog
from onceward.cli.options import with_settings
from onceward.cli.output import json_option, progress
from onceward.cli.trials import (
    clear_junit,
    confirm_sandbox,
    deliver,
    given_words,
    junit_option,
    only_option,
    sandbox_option,
)
from onceward.errors import BadInput, SetupError
from onceward.observe.logs import configure_logs
from onceward.plugins.catalog import import_named
from onceward.secrets import describe, scrub
from onceward.settings.model import Settings
from onceward.transport.cloudevents import decode
from onceward.transport.files import BadLine, read_events
from onceward.transport.message import Event

_TAKEN = {"lanes", "limits", "handler_timeout", "max_attempts", "backoff", "max_backoff"}
"""Of a deployment's settings, the drill takes these. It never reaches its Kafka or Redis."""
_PARALLEL = 12


@click.command("drill")
@click.argument("event")
@sandbox_option
@click.option(
    "--count",
    metavar="MODULE:FUNCTION",
    help="(payload) -> how many effects the provider holds. Default: the effects' own lookups.",
)
@click.option(
    "--callback", metavar="MODULE:FUNCTION", help="(external key) -> the provider's callback."
)
@only_option
@click.option(
    "--no-compare", is_flag=True, help="Leave out the runs without Onceward, which make duplicates."
)
@click.option("--skip-waits", is_flag=True, help="Skip `settle`, for a provider that never lags.")
@click.option(
    "--parallel",
    type=click.IntRange(1, 100),
    metavar="N",
    help=f"Paths at a time. [default: {_PARALLEL}, or 1 with --count or --skip-waits]",
)
@junit_option
@json_option
@with_settings("config", "handlers", "plugins")
def command(
    settings: Settings,
    event: str,
    sandbox: bool,
    count: str | None,
    callback: str | None,
    only: tuple[str, ...],
    no_compare: bool,
    skip_waits: bool,
    parallel: int | None,
    junit: Path | None,
    as_json: bool,
) -> None:
    """Run a handler through every crash point and lost reply.

    EVENT is a sample event, as JSON or in a file. In its strings, {{fresh}} becomes a value that
    is new for each path. The drill sends real effects, a few dozen for each step.

    The exit status is 0 if every path passed, 1 if one failed, and 2 if the drill could not run.
    """
    from onceward.testing.drills import Drill, handler_of
    from onceward.testing.trials import Setup

    sample = _sample(event)
    if not sandbox:
        confirm_sandbox(f"the drill sends real effects of {sample.type!r}")
    if "log_level" not in settings.model_fields_set:
        configure_logs(settings.model_copy(update={"log_level": "error"}))
    with redirect_stdout(sys.stderr):  # What a handler prints must not get into the JSON.
        catalog = load_catalog(settings)
        setup = Setup(
            catalog,
            handler_of(catalog, sample.type),
            sample.data,
            sample.attributes,
            _function("--count", count),
            _function("--callback", callback),
            clock=None,
            real_time=not skip_waits,
            settings=settings.model_dump(include=_TAKEN & settings.model_fields_set),
        )
        clear_junit(junit)
        at_once = parallel or (1 if count or skip_waits else _PARALLEL)
        try:
            with progress("Drilling") as advance:
                drill = Drill(setup, not no_compare, _rerun(), lambda _: advance(1))
                report = asyncio.run(drill.run({}, only, at_once))
        except BadInput as error:
            raise SetupError(f"the sample event is refused: {error}") from None
    deliver(report, as_json, junit)


def _sample(given: str) -> Event:
    if given.lstrip().startswith(("{", "[")):
        entries = read_events(io.BytesIO(given.encode(errors="surrogateescape")), "the event")
    else:
        entries = read_events(Path(given))
    found = list(islice(entries, 2))
    if found and isinstance(found[0], BadLine):
        raise SetupError(str(found[0]))
    if len(found) != 1 or isinstance(found[0], BadLine):
        raise SetupError(f"give exactly one sample event, not {'several' if found else 'none'}")
    try:
        return decode(found[0])
    except BadInput as error:
        raise SetupError(f"the sample event is refused: {error}") from None


def _function(flag: str, name: str | None) -> Callable[..., Any] | None:
    if name is None:
        return None
    try:
        found = import_named(name)
    except (Exception, SystemExit) as error:
        raise SetupError(f"cannot load {flag} {name}: {describe(error)}") from None
    if not callable(found):
        raise SetupError(f"{flag} takes MODULE:FUNCTION or FILE.py:FUNCTION, not {name}")
    return found


def _rerun() -> Callable[[str], str]:
    """The command as it was given, for one path and without the reports."""
    words = ["onceward", "drill", *given_words()]
    return lambda path: scrub(shlex.join([*words, "--only", path]))
