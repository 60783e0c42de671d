"""Draws the CPU benchmark: python -m benchmarks.cpu.plot out/cpu_rows.json docs/cpu.png"""

import json
import sys
from pathlib import Path

from matplotlib import pyplot

from benchmarks.cpu.rows import ROWS

if __name__ == "__main__":
    results, picture = sys.argv[1:]
    measured = json.loads(Path(results).read_text())["rows"]
    found = [measured[name] for name in reversed(ROWS) if name in measured]
    titles, ratios = ([row[key] for row in found] for key in ("title", "ratio"))
    figure, ax = pyplot.subplots(figsize=(7.5, 4), layout="tight")
    ax.bar_label(ax.barh(titles, ratios, color="#9ecae1"), fmt="%.2f", label_type="center")
    ax.axvline(1, color="grey", lw=1, ls=":", label="PyTorch")
    ax.set_xlabel("jaxshard's speed over PyTorch's")
    ax.legend(loc="lower right")
    figure.savefig(picture, dpi=90)
