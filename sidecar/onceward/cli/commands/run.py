import sys
from pathlib import Path

import click

from onceward.app.folder import require_usual_place
from onceward.cli.options import with_settings
from onceward.errors import SetupError
from onceward.settings.model import Settings


@click.command("run")
@click.option(
    "--input",
    "events",
    type=click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path),
    help="With --embedded: run the events in this file, print their receipts, and exit.",
)
@with_settings()
def command(settings: Settings, events: Path | None) -> None:
    """Run the sidecar.

    Each setting is also a variable (ONCEWARD_MAX_ATTEMPTS) and a key of the --config file
    (max_attempts). With --input, the exit status is 1 after a bad line, and otherwise 3 if an
    action has not ended.
    """
    from onceward.cli.process import run

    if events and not settings.embedded:
        raise SetupError("--input needs --embedded; to put a file on Kafka, use `onceward send`")
    if events and sys.stdout is None:
        raise SetupError("standard output is closed; to drop the receipts, send it to /dev/null")
    require_usual_place(settings, events)
    raise SystemExit(run(settings, events))
