"""Draw docs/benchmarks.svg from the first comparison in docs/benchmarks.md. It needs matplotlib."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"
ROW = r"^\| ([^|]+) \| ([^|]+) \|[^|]+\|[^|]+\| ([\d.]+) \(([\d.]+) to ([\d.]+)\) \| ([\d.]+) \|$"
COLOURS = {"Zen 5": "#2a6fb0", "Zen 5, AVX2": "#8db6dd", "Zen 2": "#e08a2c"}

section = PAGE.read_text().split("## Against llama.cpp")[1].split("\n## ")[0]
works, machines, *figures = zip(*re.findall(ROW, section, re.MULTILINE), strict=True)
ratios, lows, highs, targets = ([float(value) for value in column] for column in figures)
plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "coli"})
figure, axes = plt.subplots(figsize=(8, 0.4 * len(works) + 1), layout="constrained")
for row, (name, ratio, low, high) in enumerate(zip(machines, ratios, lows, highs, strict=True)):
    axes.barh(row, ratio, color=COLOURS[name], xerr=[[ratio - low], [high - ratio]], ecolor="#444444")
    axes.text(max(high, targets[row]) + 0.15, row, f"{ratio:.2f}", va="center")
axes.scatter(
    targets, range(len(works)), marker="D", color="white", edgecolor="black", zorder=3, label="target"
)
axes.axvline(1, color="black", linewidth=1, label="llama.cpp")
axes.set_yticks(range(len(works)), [f"{work} ({name})" for work, name in zip(works, machines, strict=True)])
axes.set(xlabel="coli's speed over llama.cpp's: median and range of five", xlim=(0, max(highs) * 1.15))
axes.invert_yaxis()
axes.spines[["top", "right"]].set_visible(False)
axes.legend(loc="upper right", frameon=False)
figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})
