"""Draws the results of `timings/speed.py --json FILE` into docs/images/speed.png."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

CLASSES = (8, 128, 1024, 32_768)


def draw(axes, suite):
    rows = [suite[f"{classes:,} classes, scale 1, float32"] for classes in CLASSES]
    curves = {}
    for name in rows[0]:
        times = [row[name].get("ms", float("inf")) for row in rows]
        label = "entmax package, best setting" if name.startswith("entmax ") else name
        curves[label] = list(map(min, times, curves.get(label, times)))
    for label, times in curves.items():
        style = {"ours": {"color": "black", "linewidth": 2.5}, "jax.nn.softmax": {"linestyle": ":"}}
        axes.loglog(CLASSES, times, marker="o", label=label, **style.get(label, {}))
    axes.set_xticks(CLASSES, [f"{classes:,}" for classes in CLASSES])
    axes.tick_params(axis="x", which="minor", bottom=False)
    axes.set_xlabel("classes")
    axes.legend(frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=2, fontsize=9)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    run = json.loads(parser.parse_args().results.read_text())
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    panels = figure.subplots(1, 3, sharey=True)
    for axes, name in zip(panels, ("sparsemax", "entmax15", "gumbel_softmax"), strict=True):
        draw(axes, run["results"][name])
        axes.set_title(name)
    panels[0].set_ylabel(f"ms for value and gradient, {run['device']}")
    figure.savefig(Path(__file__).parents[2] / "docs/images/speed.png", dpi=110)
