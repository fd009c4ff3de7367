"""A drill's report for a terminal, for scripts and for a CI server."""

from dataclasses import asdict
from typing import Any
from xml.etree import ElementTree

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from onceward.core.text import printable
from onceward.testing.report import DrillReport, Outcome, Path, shown, told

_STYLES = {"effect": "green", "no effect": "green", "unknown": "yellow", "duplicate": "bold red"}


def table(report: DrillReport) -> RenderableType:
    compared = any(path.without for path in report.paths)
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    grid.add_column("\nPath", no_wrap=True)
    for side in ["Without", "Onceward"] if compared else ["Onceward"]:
        for title in (f"{side}\nbelieved", "\nprovider", "\nverdict"):
            grid.add_column(title, no_wrap=True)
    grid.add_column()
    for path in report.paths:
        grid.add_row(
            Text(printable(path.name)),
            *(_cells(path.without) if compared else []),
            *_cells(path.onceward),
            Text("ok", "green") if path.passed else Text("FAILED", "bold red"),
        )
    return Group(Text(printable(f"Drill of {report.type}"), "bold"), Text(), grid)


def _cells(outcome: Outcome | None) -> list[Text]:
    if outcome is None:
        return [Text("-", "dim")] * 3
    return [
        Text(outcome.belief),
        Text(printable(shown(outcome.provider))),
        Text(outcome.verdict, _STYLES[outcome.verdict]),
    ]


def findings(report: DrillReport) -> list[Text]:
    """Lines that are not to be wrapped, so that a command can be copied."""
    lines = []
    for path in report.paths:
        if not path.passed:
            lines += [Text(), Text(printable(f"{path.name}: {path.fault}"), "bold red")]
            lines += [Text(f"  {line}") for line in _failure(path)]
    failed = sum(not path.passed for path in report.paths)
    summary = f"{len(report.paths) - failed} of {len(report.paths)} paths passed."
    summary += f" Duplicates: {_duplicates([it.onceward for it in report.paths])} with Onceward"
    if plain := [it.without for it in report.paths if it.without]:
        summary += f", {_duplicates(plain)} without"
    lines += [Text(), Text(f"{summary}.", "bold red" if failed else "bold green")]
    if any(path.onceward.resolved_to for path in report.paths):
        lines.append(
            Text("Where an unknown effect was applied, the drill resolved it and went on.")
        )
    if report.counted_by == "lookup":
        lines.append(Text("The handler's own lookups did the counting. --count is stricter."))
    return lines


def _duplicates(outcomes: list[Outcome]) -> int:
    return sum(outcome.verdict == "duplicate" for outcome in outcomes)


def _failure(path: Path) -> list[str]:
    lines = [f"{mistake.code}: {mistake.message}" for mistake in path.mistakes]
    return [printable(line) for line in (*lines, f"rerun: {path.rerun}")]


def as_json(report: DrillReport) -> dict[str, Any]:
    paths = [asdict(path) | {"passed": path.passed} for path in report.paths]
    return asdict(report) | {"passed": report.passed, "paths": paths}


def as_junit(report: DrillReport) -> bytes:
    suites = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        suites,
        "testsuite",
        name=f"onceward drill {report.type}",
        tests=str(len(report.paths)),
        failures=str(sum(not path.passed for path in report.paths)),
        errors="0",
        time=f"{sum(path.seconds for path in report.paths):.3f}",
    )
    for path in report.paths:
        name, seconds = printable(path.name), f"{path.seconds:.3f}"
        case = ElementTree.SubElement(
            suite, "testcase", classname=report.type, name=name, time=seconds
        )
        if not path.passed:
            lines = _failure(path)
            code = path.mistakes[0].code
            failure = ElementTree.SubElement(case, "failure", type=code, message=lines[0])
            failure.text = "\n".join(lines)
        lines = [path.fault, f"With Onceward, {told(path.onceward)}"]
        if path.without:
            lines.append(f"Without it, {told(path.without)}")
        ElementTree.SubElement(case, "system-out").text = "\n".join(map(printable, lines))
    ElementTree.indent(suites)
    document: bytes = ElementTree.tostring(suites, "utf-8", xml_declaration=True)
    return document
