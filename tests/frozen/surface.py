"""The public surface, as lines. `python -m tests.frozen.surface` adds new ones to surface/.

The lines are so worded that a compatible change only adds some, and any other loses one.
"""

from pathlib import Path

from tests.frozen.commands import commands, outputs
from tests.frozen.metrics import metrics
from tests.frozen.names import python
from tests.frozen.schemas import chart, events, plugins, routes, settings

FOLDER = Path(__file__).with_name("surface")
PARTS = {
    it.__name__: it
    for it in (python, commands, outputs, settings, plugins, routes, events, metrics, chart)
}


def recorded(part):
    path = FOLDER / f"{part}.txt"
    return set(path.read_text().splitlines()) if path.exists() else set()


if __name__ == "__main__":
    for part, lines in PARTS.items():
        everything = sorted(recorded(part) | set(lines()))
        (FOLDER / f"{part}.txt").write_text("\n".join(everything) + "\n")
