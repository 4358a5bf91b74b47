"""Draws docs/benchmarks.svg from the tables of docs/benchmarks.md that have a column named Ratio."""

import re
from itertools import groupby
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"


def ratios(text):
    """The ratio of each case, by the heading above its table."""
    found = {}
    for title, body in re.findall(r"^#+ ([^\n]*)\n(.*?)(?=^#|\Z)", text, re.MULTILINE | re.DOTALL):
        for is_table, lines in groupby(body.splitlines(), lambda line: line.startswith("|")):
            head, *rows = ([cell.strip(" *") for cell in line.split("|")[1:-1]] for line in lines)
            if is_table and "Ratio" in head:
                found[title] = {row[0]: float(row[head.index("Ratio")]) for row in rows[1:]}
    return found


def draw(suites, file):
    figure = Figure((8, 0.42 * len(suites) + 0.9), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="speed over the fastest peer's; each dot is a case")
    for row, cases in enumerate(suites.values()):
        colors = ["#c0392b" if ratio < 1 else "#1f6fb2" for ratio in cases.values()]
        axes.scatter(cases.values(), [row] * len(cases), c=colors, alpha=0.65, linewidths=0, zorder=3)
    ticks = [0.5, 1, 2, 4, 10, 30, 100, 300, 1000]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_yticks(range(len(suites)), list(suites))
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.grid(color="#e6e6e6")
    axes.axvline(1, color="black", linewidth=0.8)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tilewright"}):
        figure.savefig(file, metadata={"Date": None})


if __name__ == "__main__":
    draw(ratios(PAGE.read_text(encoding="utf-8")), PAGE.with_suffix(".svg"))
