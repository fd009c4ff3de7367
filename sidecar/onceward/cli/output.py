"""Printing for people and for scripts. Text from events is data, and never terminal markup."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import click
import msgspec

from onceward.core.text import printable

_encode = msgspec.json.Encoder(decimal_format="number").encode

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")


def say(text: str = "", *, err: bool = False) -> None:
    stream = sys.stderr if err else sys.stdout
    encoding = stream.encoding or "utf-8"
    click.echo(printable(text).encode(encoding, "backslashreplace").decode(encoding), err=err)


def confirm(question: str, instead: str) -> None:
    """Go on only after a yes at a terminal. A script is told what to do `instead`."""
    if not sys.stdin.isatty():
        raise click.UsageError(instead)
    click.confirm(printable(question), abort=True, err=True)


def print_json(value: Any) -> None:
    """One line of UTF-8, whatever the locale. Structs and exact numbers are understood."""
    click.echo(_encode(value))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns. Nothing is cut or wrapped, so that ids can be copied and lines grepped."""
    from rich.cells import cell_len

    lines = [[header.upper() for header in headers]]
    lines += ([printable(str(it)) for it in row] for row in rows)
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (it + " " * (width - cell_len(it)) for it, width in zip(line, widths, strict=True))
        say("  ".join(cells).rstrip())


def print_rows(rows: Sequence[Mapping[str, object]], as_json: bool, if_none: str) -> None:
    """One object a line, or a table with their keys as its headers."""
    if as_json:
        for row in rows:
            print_json(row)
    elif rows:
        print_table(list(rows[0]), [list(row.values()) for row in rows])
    else:
        say(if_none)


@contextmanager
def progress(label: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """A bar on standard error, if that is a terminal. Call what it yields with the work done."""
    if not sys.stderr.isatty():
        yield lambda _done: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total)
        yield lambda done: bar.advance(task, done)
