"""Drawing the README's picture from the tables in docs/benchmarks.md. This measures nothing."""

import argparse
import re
import textwrap
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
OURS = "shardtensor"
MEMORY = "growth of a rank's peak memory, MiB"

Table = dict[str, dict[str, str]]
Bars = dict[str, float]


def table_under(heading: str, page: str) -> Table:
    """The cells of the first table in a section, by row and column, without their markup."""
    section = page.split(f"\n## {heading}\n")[1]
    lines = re.search(r"(?m)(?:^\|.*\n)+", section)[0].splitlines()
    (_, *columns), _, *rows = (
        [re.sub(r"[*`]", "", cell).strip() for cell in line.split("|")[1:-1]] for line in lines
    )
    return {name: dict(zip(columns, cells, strict=True)) for name, *cells in rows}


def draw_bars(axes: Any, bars: Bars, label: str, digits: int) -> None:
    colours = ["tab:blue" if name.startswith(OURS) else "silver" for name in bars]
    drawn = axes.barh(
        [textwrap.fill(name, 44) for name in bars], list(bars.values()), color=colours
    )
    axes.bar_label(drawn, fmt=f"{{:,.{digits}f}}", padding=3)
    axes.set(xlabel=label, xticks=[], ylim=(len(bars) - 0.5, -0.5))
    axes.set_xlim(0, 1.18 * max(bars.values()))
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.tick_params(length=0)


def draw(page: str) -> Figure:
    """Every row of two tables, so that each peer is there in each setting that was measured."""
    building, training = table_under("Construction", page), table_under("Training", page)
    batch = next(iter(training[OURS]))
    steps = {name: [float(n) for n in row[batch].split(",")] for name, row in training.items()}

    figure = Figure(figsize=(10, 6.4), layout="constrained")
    figure.get_layout_engine().set(h_pad=0.1, w_pad=0.1)
    grid = figure.subplots(2, 2, sharey="row", height_ratios=[len(steps), len(building)])
    (step_time, step_memory), (build_time, build_memory) = grid

    step_time.set_title(f"Training a 30M Llama, {batch}", loc="left", weight="bold")
    draw_bars(step_time, {name: ms for name, (ms, _) in steps.items()}, "ms for a step", 0)
    draw_bars(step_memory, {name: mib for name, (_, mib) in steps.items()}, MEMORY, 0)

    build_time.set_title("Building a 400M Llama", loc="left", weight="bold")
    seconds, peaks = (
        {name: float(row[column]) for name, row in building.items()}
        for column in ("Wall s", "Peak MiB")
    )
    draw_bars(build_time, seconds, "seconds", 1)
    draw_bars(build_memory, peaks, MEMORY, 0)

    figure.supxlabel("2 CPU ranks over gloo, in float32. Shorter is better.", size="medium")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=DOCS / "speed-and-memory.png")
    options = parser.parse_args()
    draw((DOCS / "benchmarks.md").read_text(encoding="utf-8")).savefig(options.output, dpi=100)


if __name__ == "__main__":
    main()
