"""A drill's or a probe's report for a terminal, for scripts and for a CI server."""

from dataclasses import asdict
from typing import Any
from xml.etree import ElementTree

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from onceward.core.text import printable
from onceward.testing.report import (
    DrillReport,
    Outcome,
    Path,
    ProbePath,
    ProbeReport,
    outcome_text,
    shown,
)

_STYLES = {"effect": "green", "no effect": "green", "unknown": "yellow", "duplicate": "bold red"}


def table(report: DrillReport) -> RenderableType:
    compared = any(path.without for path in report.paths)
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    grid.add_column("\nPath", no_wrap=True)
    probed = isinstance(report, ProbeReport)
    for side in ["Program"] if probed else ["Without", "Onceward"] if compared else ["Onceward"]:
        for title in (f"{side}\nbelieved", "\nprovider", "\nverdict"):
            grid.add_column(title, no_wrap=True)
    if probed:
        grid.add_column("\nretry", no_wrap=True)
    grid.add_column()
    for path in report.paths:
        grid.add_row(
            Text(printable(path.name)),
            *(_cells(path.without) if compared else []),
            *_cells(None if probed and not path.onceward.provider else path.onceward),
            *([path.retry] if isinstance(path, ProbePath) else []),
            Text("ok", "green") if path.passed else Text("FAILED", "bold red"),
        )
    heading = f"{_command(report).title()} of {report.type}"
    return Group(Text(printable(heading), "bold"), Text(), grid)


def _command(report: DrillReport) -> str:
    return "probe" if isinstance(report, ProbeReport) else "drill"


def _note(path: Path) -> list[str]:
    return [path.note] if isinstance(path, ProbePath) and path.note else []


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
        if not path.passed or _note(path):
            style = "yellow" if path.passed else "bold red"
            lines += [Text(), Text(printable(f"{path.name}: {path.fault}"), style)]
            lines += [Text(f"  {line}") for line in _details(path)]
    failed = sum(not path.passed for path in report.paths)
    summary = f"{len(report.paths) - failed} of {len(report.paths)} paths passed."
    summary += f" Duplicates: {_duplicates([it.onceward for it in report.paths])}"
    if not isinstance(report, ProbeReport):
        summary += " with Onceward"
    elif noted := sum(bool(_note(path)) for path in report.paths):
        summary += f". Paths that could not tell: {noted}"
    if plain := [it.without for it in report.paths if it.without]:
        summary += f", {_duplicates(plain)} without"
    lines += [Text(), Text(f"{summary}.", "bold red" if failed else "bold green")]
    if any(path.onceward.resolved_to for path in report.paths):
        lines.append(
            Text("Where an unknown effect was applied, the drill resolved it and went on.")
        )
    lines += [Text(printable(str(lag))) for lag in report.lags]
    if report.counted_by == "lookup":
        lines.append(Text("The handler's own lookups did the counting. --count is stricter."))
    return lines


def _duplicates(outcomes: list[Outcome]) -> int:
    return sum(outcome.verdict == "duplicate" for outcome in outcomes)


def _details(path: Path) -> list[str]:
    lines = [f"{mistake.code}: {mistake.message}" for mistake in path.mistakes]
    return [printable(line) for line in (*lines, *_note(path), f"rerun: {path.rerun}")]


def as_json(report: DrillReport) -> dict[str, Any]:
    paths: list[dict[str, Any]] = [asdict(path) | {"passed": path.passed} for path in report.paths]
    if isinstance(report, ProbeReport):
        for path in paths:
            path |= path.pop("onceward")
            del path["without"], path["resolved_to"]
        return {"program": report.type, "passed": report.passed, "paths": paths}
    return asdict(report) | {"passed": report.passed, "paths": paths}


def as_junit(report: DrillReport) -> bytes:
    suites = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        suites,
        "testsuite",
        name=printable(f"onceward {_command(report)} {report.type}"),
        tests=str(len(report.paths)),
        failures=str(sum(not path.passed for path in report.paths)),
        errors="0",
        time=f"{sum(path.seconds for path in report.paths):.3f}",
    )
    for path in report.paths:
        name, seconds = printable(path.name), f"{path.seconds:.3f}"
        case = ElementTree.SubElement(
            suite, "testcase", classname=printable(report.type), name=name, time=seconds
        )
        if not path.passed:
            lines = _details(path)
            code = path.mistakes[0].code
            failure = ElementTree.SubElement(case, "failure", type=code, message=lines[0])
            failure.text = "\n".join(lines)
        lines = [path.fault, f"With Onceward, {outcome_text(path.onceward)}"]
        if isinstance(path, ProbePath):
            lines = [
                path.fault,
                f"{outcome_text(path.onceward)}; retry: {path.retry}",
                *_note(path),
            ]
        if path.without:
            lines.append(f"Without it, {outcome_text(path.without)}")
        ElementTree.SubElement(case, "system-out").text = "\n".join(map(printable, lines))
    ElementTree.indent(suites)
    document: bytes = ElementTree.tostring(suites, "utf-8", xml_declaration=True)
    return document
