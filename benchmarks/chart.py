"""Draws the ratios in the JSON files that compare.py writes: `chart.py OUT.svg RESULTS.json...`."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

PHASES = {"prefill": ("#2a6f97", -0.2), "decode": ("#e08e45", 0.2)}


def draw(out, paths):
    figures = [figure for path in paths for figure in json.loads(Path(path).read_text())["figures"]]
    figures = [figure for figure in figures if figure["measure"].split(",")[0] in PHASES]
    figures = [figure for figure in figures if figure["peer"] == "llama.cpp"]
    rows = list(dict.fromkeys(figure["case"] for figure in figures))
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": ""})
    _, axes = plt.subplots(figsize=(7.5, 1.2 + 0.42 * len(rows)), layout="constrained")
    for phase, (colour, shift) in PHASES.items():
        own = [figure for figure in figures if figure["measure"].startswith(phase)]
        places = [rows.index(figure["case"]) + shift for figure in own]
        bars = axes.barh(places, [figure["ratio"] for figure in own], 0.38, color=colour, label=phase)
        axes.bar_label(bars, fmt="%.2f", label_type="center", color="white", fontsize=8)
    axes.axvline(1, color="grey", linewidth=0.8, zorder=0)
    axes.set_yticks(range(len(rows)), rows)
    axes.set_xlabel("puna's tokens a second over llama.cpp's")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    plt.savefig(out, metadata={"Date": None})


if __name__ == "__main__":
    draw(sys.argv[1], sys.argv[2:])
