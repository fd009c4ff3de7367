import asyncio

import click

from onceward.app import status
from onceward.cli.options import CONNECTION, with_settings
from onceward.cli.output import json_option, print_json, print_table
from onceward.settings.model import Settings


@click.command("check")
@json_option
@with_settings(*CONNECTION, "handlers", "roles")
def command(settings: Settings, as_json: bool) -> None:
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
