"""The flags that name a period: --since, --until and --timezone."""

from collections.abc import Callable
from datetime import UTC, tzinfo
from zoneinfo import ZoneInfo

import click

from onceward.audit.periods import Period
from onceward.cli.options import Command
from onceward.errors import BadInput


def _zone(_context: click.Context, _option: click.Parameter, name: str | None) -> tzinfo | None:
    try:
        return ZoneInfo(name) if name else None
    except (KeyError, ValueError, OSError):
        raise click.BadParameter(f"{name!r} is not a zone like UTC or Europe/Berlin") from None


def period_options(zone_help: str) -> Callable[[Command], Command]:
    since = click.option("--since", metavar="TIME", help="The first day, or an RFC 3339 time.")
    until = click.option("--until", metavar="TIME", help="The last day, or an RFC 3339 time.")
    zone = click.option("--timezone", "zone", metavar="ZONE", callback=_zone, help=zone_help)
    return lambda command: since(until(zone(command)))


def period_of(since: str | None, until: str | None, zone: tzinfo | None) -> Period:
    try:
        return Period.read(since, until, zone or UTC)
    except BadInput as error:
        raise click.BadParameter(str(error), param_hint="--since or --until") from None
