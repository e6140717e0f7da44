"""Draws each map, and its gradient, against the temperature, into docs/images."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
from matplotlib.figure import Figure

import jax_relax as rx

LOGITS = jnp.array([1.0, 0.6, 0.0, -1.0])
TEMPERATURES = jnp.geomspace(0.03, 30, 600)


def draw(column, method):
    weights = functools.partial(rx.one_hot, method=method, hard=False)
    values = jax.vmap(lambda t: weights(LOGITS, temperature=t))(TEMPERATURES)
    slopes = jax.vmap(lambda t: jax.jacrev(weights)(LOGITS, temperature=t)[0])(TEMPERATURES)
    for axes, curves in zip(column, (values, slopes), strict=True):
        axes.semilogx(TEMPERATURES, curves, label=[f"logit {x:g}" for x in LOGITS])
        axes.grid(alpha=0.25)
    column[0].set_title(method)
    column[1].set_xlabel("temperature")


if __name__ == "__main__":
    figure = Figure(figsize=(10, 5), layout="constrained")
    grid = figure.subplots(2, 3, sharex=True, sharey="row")
    for column, method in zip(grid.T, ("softmax", "entmax15", "sparsemax"), strict=True):
        draw(column, method)
    grid[0, 0].set_ylabel("weight")
    grid[1, 0].set_ylabel("gradient of the best weight")
    grid[0, 0].legend(frameon=False)
    figure.savefig(Path(__file__).parents[2] / "docs/images/maps.png", dpi=110)
