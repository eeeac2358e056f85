"""Draws the saved output of benchmarks, for the site."""

import json
from collections.abc import Iterator
from pathlib import Path

from matplotlib.figure import Figure

from . import report

COMPARISONS = {
    "compare": "Against the peers",
    "compare-huge-pages": "Against the peers, when they have huge pages too",
}


def read_ratios(text: str) -> tuple[str, dict[str, dict[str, float]]]:
    """The heading of a Markdown file, and the columns of its table: a ratio for each row's name."""
    heading, *lines = text.splitlines()
    header, _, *rows = (
        [cell.strip() for cell in line.strip("|").split("|")]
        for line in lines
        if line.startswith("|")
    )
    if len(header) > len(rows) + 1:  # the workloads are the longer side
        header, *rows = map(list, zip(header, *rows, strict=True))
    columns = {
        name: {row[0]: float(row[place].removesuffix("x")) for row in rows}
        for place, name in enumerate(header[1:], start=1)
    }
    return heading.removeprefix("# "), columns


def draw_ratios(columns: dict[str, dict[str, float]], path: Path) -> None:
    names, height = list(next(iter(columns.values()))), 0.8 / len(columns)
    figure = Figure(figsize=(9, 1 + 0.16 * len(names) * (len(columns) + 1)), layout="constrained")
    axes = figure.subplots()
    for place, (label, ratios) in enumerate(columns.items()):
        positions = [row - 0.4 + (place + 0.5) * height for row in range(len(names))]
        bars = axes.barh(positions, list(ratios.values()), height, label=label)
        axes.bar_label(bars, fmt="%.2f", fontsize=7, padding=2)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3)
    figure.savefig(path, dpi=110)


def draw_all(results: Path, folder: Path) -> Iterator[tuple[str, Path]]:
    """Draws compare.py's JSON and every Markdown table in ``results``. Yields titles and images."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, title in COMPARISONS.items():
        run, image = json.loads((results / f"{name}.json").read_text()), folder / f"{name}.png"
        report.draw_chart(run["results"], run["title"], image)
        yield title, image
    for file in sorted(results.glob("*.md")):
        title, columns = read_ratios(file.read_text())
        draw_ratios(columns, image := folder / f"{file.stem}.png")
        yield title, image
