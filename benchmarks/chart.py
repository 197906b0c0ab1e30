"""Draws the chart in docs/performance.md. Needs matplotlib.

python benchmarks/chart.py ROWS.json docs/performance.svg     after `llm.py --json ROWS.json`
"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure


def main() -> None:
    source, target = sys.argv[1:]
    rows = [row for row in json.loads(Path(source).read_text()) if "llama.cpp" in row]
    rows.sort(key=lambda row: row["work"])
    ratios = [row["ours"] / row["llama.cpp"] for row in rows]
    figure = Figure(figsize=(7.5, 1 + 0.27 * len(rows)), layout="constrained")
    axes = figure.subplots()
    colours = ["#2a6fb0" if row["work"].startswith("decode") else "#d9822b" for row in rows]
    bars = axes.barh([f"{row['work']}, {row['shape']}, {row['weights']}" for row in rows], ratios, color=colours)
    axes.bar_label(bars, [f"{ratio:.2f}x" for ratio in ratios], padding=3)
    axes.axvline(1, color="black", linewidth=1, linestyle="--")
    axes.set(xlabel="tokens/s over llama.cpp's (dashed: equal)", xlim=(0, 1.12 * max(ratios)))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(target, metadata={"Date": None} if target.endswith(".svg") else None)


if __name__ == "__main__":
    main()
