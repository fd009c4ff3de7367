"""Running a sidecar, and testing its setup beforehand."""

import asyncio
import sys
from pathlib import Path

import click

from onceward.app import status
from onceward.app.folder import require_usual_place
from onceward.cli.options import CONNECTION, WithAllSettings, with_settings
from onceward.cli.output import json_option, print_json, print_table
from onceward.errors import SetupError
from onceward.settings.model import Settings


@click.command("run", cls=WithAllSettings)
@click.option(
    "--input",
    "events",
    type=click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path),
    help="With --embedded: run the events in this file, print their receipts, and exit.",
)
@with_settings()
def run_sidecar(settings: Settings, events: Path | None) -> None:
    """Run the sidecar.

    Each setting is also a variable (ONCEWARD_MAX_ATTEMPTS) and a key of the --config file
    (max_attempts). With --input, the exit status is 1 after a bad line or a failed action, and
    otherwise 3 if an action has not ended.
    """
    from onceward.cli.process import run

    if events and not settings.embedded:
        raise SetupError("--input needs --embedded; to put a file on Kafka, use `onceward send`")
    if events and sys.stdout is None:
        raise SetupError("standard output is closed; to drop the receipts, send it to /dev/null")
    require_usual_place(settings, events)
    raise SystemExit(run(settings, events))


@click.command("check")
@json_option
@with_settings(*CONNECTION, "handlers", "roles")
def check(settings: Settings, as_json: bool) -> None:
    """Test settings, plugins, servers, permissions and key rules before a rollout.

    Give it the settings of `onceward run`. It changes nothing. The exit status is 0 if all is
    well, 1 if a check failed, and 2 if the settings cannot be read.
    """
    from onceward.app.check import Checker

    findings = asyncio.run(Checker(settings).run())
    ok = all(finding.ok for finding in findings)
    if as_json:
        print_json({"ok": ok, "checks": [finding._asdict() for finding in findings]})
    else:
        rows = [(it.what, "ok" if it.ok else "FAILED", it.detail) for it in findings]
        print_table(("check", "result", "detail"), rows)
    raise SystemExit(0 if ok else status.REFUSED)
