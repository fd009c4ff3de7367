"""The command behind `scripts/bench`."""

import json
import logging
import os
import platform
import resource
import sysconfig
import time
from contextlib import ExitStack, suppress
from importlib.metadata import version
from pathlib import Path

import click
import psutil
import structlog
import uvloop

from benchmarks import compare, crowding, embedded, footprint, latency, report
from benchmarks.lineup import PROVIDERS, SYSTEMS, USUAL
from benchmarks.trial import Rig

PARTS = {
    "throughput": compare.throughput,
    "faults": compare.faults,
    "latency": latency.measure,
    "embedded": embedded.measure,
    "duplicates": footprint.duplicates,
    "alone": footprint.alone,
    "idle": footprint.idle,
    "stored": footprint.stored,
    "imports": footprint.imports,
    "crowding": crowding.crowding,
    "held": crowding.held,
    "paused": crowding.paused,
}
QUICK = ("bare", "declared", "onceward")
LIBRARIES = ("aiokafka", "redis", "faststream", "aws-lambda-powertools", "dbos", "temporalio")


@click.command()
@click.option("--quick", is_flag=True, help="Only the throughput of Onceward and the bare loop.")
@click.option("--part", "parts", multiple=True, type=click.Choice(PARTS), help="Default: all.")
@click.option(
    "--system",
    "names",
    multiple=True,
    type=click.Choice(SYSTEMS),
    help="For throughput, faults and latency. Default: all but the encrypted ones.",
)
@click.option(
    "--provider",
    "providers",
    multiple=True,
    type=click.Choice(PROVIDERS),
    help="For throughput. Default: all.",
)
@click.option("--rounds", default=3, type=click.IntRange(1, 100), show_default=True)
@click.option("--scale", default=1.0, type=click.FloatRange(0.01, 10), help="Of each run's size.")
@click.option("--kafka", envvar="ONCEWARD_TEST_KAFKA", help="A test broker, instead of a new one.")
@click.option("--json", "as_json", is_flag=True, help="Print every figure as JSON.")
@click.option("--save", type=click.File("w", lazy=False), help="Also write that JSON to a file.")
@click.option("--plot", type=click.Path(dir_okay=False, path_type=Path), help="Write an SVG.")
def main(quick, parts, names, providers, rounds, scale, kafka, as_json, save, plot) -> None:
    """Measure Onceward and its peers, and print the tables of docs/performance.md.

    Repeat --part, --system and --provider to choose several.
    """
    names = [it for it in SYSTEMS if it in (names or (QUICK if quick else USUAL))]
    parts = [it for it in PARTS if it in (parts or (["throughput"] if quick else PARTS))]
    usual_providers = ["instant"] if quick else PROVIDERS
    providers = [it for it in PROVIDERS if it in (providers or usual_providers)]
    if plot and "throughput" not in parts:
        raise click.UsageError("--plot needs the part throughput")
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.ERROR))
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)  # A new topic has no leader at first.
    _allow_many_connections()
    figures = {"setting": _setting() | {"rounds": rounds, "scale": scale}}
    try:
        with ExitStack() as stack:
            uvloop.run(_measure(Rig(kafka, stack, rounds, scale), parts, names, providers, figures))
    finally:  # The parts that finished are worth having, whatever stopped the next.
        text = json.dumps(figures, indent=1)
        click.echo(text if as_json else "\n\n".join(report.tables(figures)))
        if save:
            save.write(text)
        if plot and figures.get("throughput"):
            plot.write_text(report.plot(figures["throughput"]))


async def _measure(rig: Rig, parts: list, names: list, providers: list, figures: dict) -> None:
    chosen = {"throughput": (names, providers), "faults": (names,), "latency": (names,)}
    loads = figures["setting"]["load average, at the start and after each part"] = {}
    loads["start"] = round(os.getloadavg()[0], 1)
    for part in parts:
        began = time.monotonic()
        figures[part] = await PARTS[part](rig, *chosen.get(part, ()))
        loads[part] = round(os.getloadavg()[0], 1)
        click.echo(f"{part} took {time.monotonic() - began:.0f} s", err=True)


def _setting() -> dict:
    cpu = platform.processor()
    with suppress(OSError, IndexError):
        cpu = Path("/proc/cpuinfo").read_text().split("model name\t: ")[1].splitlines()[0]
    memory_gb = psutil.virtual_memory().total / 2**30
    optimised = "--enable-optimizations" in (sysconfig.get_config_var("CONFIG_ARGS") or "")
    return {
        "machine": f"{os.cpu_count()} cores, {cpu}, {memory_gb:.0f} GB, {platform.system()}",
        "python": platform.python_version() + (", profile-guided build" if optimised else ""),
        "libraries": ", ".join(f"{name} {version(name)}" for name in LIBRARIES),
    }


def _allow_many_connections() -> None:
    """Some peers hold one to Redis for each action in flight."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < soft < 4096:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(4096, hard) if hard > 0 else 4096, hard))


if __name__ == "__main__":
    main(prog_name="scripts/bench")
