"""Draws each elementwise step, and its gradient, into docs/images."""

from pathlib import Path

import jax
import jax.numpy as jnp
from matplotlib.figure import Figure

import jax_relax as rx

X, EDGES = jnp.linspace(-4, 4, 1600), jnp.array([-2.0, 0.0, 1.0])
KEYS = jax.random.split(jax.random.key(0), 4000)


def mean_hard_concrete(x):
    return jax.vmap(rx.hard_concrete, (0, None))(KEYS, x).mean()


PANELS = {
    "gate(x), greater(x, 0)": {
        method: lambda x, method=method: rx.gate(x, method=method)
        for method in ("softmax", "entmax15", "sparsemax")
    },
    "sign(x)": {
        method: lambda x, method=method: rx.sign(x, method=method)
        for method in ("softmax", "entmax15", "sparsemax")
    },
    "digitize(x, [-2, 0, 1])": {
        f"temperature {t}": lambda x, t=t: rx.digitize(x, EDGES, temperature=t) for t in (1, 0.2)
    },
    "round, floor, ceil": {f.__name__: f for f in (rx.round, rx.floor, rx.ceil)},
    "quantize(x, 1, -2, 1)": {"": lambda x: rx.quantize(x, 1.0, -2, 1)},
    "hard_concrete(key, x)": {"mean gate": mean_hard_concrete, "L0": rx.hard_concrete_l0},
}

if __name__ == "__main__":
    figure = Figure(figsize=(10, 8), layout="constrained")
    grid = figure.subplots(4, 3, sharex=True)
    pairs = dict(zip(PANELS, [*grid[:2].T, *grid[2:].T], strict=True))
    for title, (above, below) in pairs.items():
        for label, step in PANELS[title].items():
            values, slopes = jax.vmap(jax.value_and_grad(step))(X)
            above.plot(X, values)
            below.plot(X, slopes, label=label or "for x")
        above.set_title(title)
    by_step = jax.jacrev(rx.quantize, argnums=1)(X, 1.0, -2, 1)
    pairs["quantize(x, 1, -2, 1)"][1].plot(X, by_step, label="for the step")
    for above, below in pairs.values():
        above.grid(alpha=0.25)
        below.grid(alpha=0.25)
        bottom, top = below.get_ylim()
        below.set_ylim(min(bottom, 0), 1.3 * top)
        below.legend(frameon=False, fontsize=8, ncols=3, loc="upper center", columnspacing=0.8)
    for axes, label in zip(grid[:, 0], ["value", "gradient"] * 2, strict=True):
        axes.set_ylabel(label)
    figure.savefig(Path(__file__).parents[2] / "docs/images/steps.png", dpi=100)
