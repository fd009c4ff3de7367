import asyncio
from functools import partial
from pathlib import Path
from typing import Literal

import click
from pydantic import SecretStr

from onceward.cli.options import CONNECTION, with_settings
from onceward.cli.output import say
from onceward.settings.model import Settings


@click.command("migrate")
@click.option(
    "--to", type=click.Choice(["fsync", "journal"]), required=True, help="The new durability."
)
@click.option("--from-redis", metavar="URL", help="The Redis that is left, if it is not --redis.")
@click.option(
    "--from-dir",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="The embedded folder that is left.",
)
@with_settings(*CONNECTION[:4])
def command(
    settings: Settings,
    to: Literal["fsync", "journal"],
    from_redis: str | None,
    from_dir: Path | None,
) -> None:
    """Move a namespace to another durability or to another Redis, with all its keys.

    The settings name the target. Running sidecars are fenced, and nothing is sent until sidecars
    start with the new settings. If it is interrupted, run it again.
    """
    from onceward.app.encryption import reporter
    from onceward.app.moving import Mover

    if from_redis and from_dir:
        raise click.UsageError("pass --from-redis or --from-dir, not both")
    source = SecretStr(from_redis) if from_redis else from_dir

    async def move() -> None:
        counts = await Mover(settings, to, source, reporter(partial(say, err=True))).run()
        if counts:
            say("Both sides hold the same:")
            for kind, count in sorted(counts.items()):
                say(f"  {kind}: {count:,}")
        else:
            say("Nothing was left to move.")
        same = f"--namespace {settings.namespace}, --durability {to}, and this --redis and --kafka"
        say(f"Start the sidecars with {same}. Another namespace would not know these keys.")

    asyncio.run(move())
