"""Draws the CPU benchmark's results: python -m benchmarks.cpu.plot out/cpu.json docs/cpu.png"""

import json
import sys
from pathlib import Path

from matplotlib import pyplot

if __name__ == "__main__":
    results, picture = sys.argv[1:]
    found = json.loads(Path(results).read_text())[::-1]
    titles, ratios = ([row[key] for row in found] for key in ("title", "ratio"))
    figure, ax = pyplot.subplots(figsize=(7.5, 4), layout="tight")
    ax.bar_label(ax.barh(titles, ratios, color="#9ecae1"), fmt="%.2f", label_type="center")
    ax.axvline(1, color="grey", lw=1, ls=":", label="PyTorch")
    ax.set_xlabel("jaxshard's speed over PyTorch's")
    ax.legend(loc="lower right")
    figure.savefig(picture, dpi=90)
