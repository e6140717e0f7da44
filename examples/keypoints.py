"""Locate a digit on a canvas: one choice over a whole heatmap, read out as coordinates.

Only the coordinates are supervised. The soft argmax trains best here, because its value moves
smoothly between pixels; the hard one gives whole pixels, and the plain one does not train.
"""

import functools

import common
import jax
import jax.numpy as jnp
import numpy as np

import jax_relax as rx

CANVAS = 20


def plain_argmax(heatmaps):
    flat = heatmaps.reshape(len(heatmaps), -1).argmax(axis=-1)
    return jnp.stack(jnp.unravel_index(flat, heatmaps.shape[1:]), axis=-1)


READOUTS = {
    "jnp.argmax": plain_argmax,
    "hard": functools.partial(rx.argmax, axis=(1, 2)),
    "soft": functools.partial(rx.argmax, axis=(1, 2), hard=False),
}


def scatter(images, rng):
    """Each digit at a random place on a noisy canvas, and the (row, column) of its centre."""
    corners = rng.integers(0, CANVAS - 7, (len(images), 2))
    canvases = rng.normal(0, 0.1, (len(images), 1, CANVAS, CANVAS)).astype(np.float32)
    for canvas, image, (top, left) in zip(canvases, images, corners, strict=True):
        canvas[0, top : top + 8, left : left + 8] += image.reshape(8, 8)
    return canvases, np.float32(corners + 3.5)


def squared_errors(params, batch, readout):
    canvases, centres = batch
    return jnp.sum((readout(common.convnet(params, canvases)[:, 0]) - centres) ** 2, axis=-1)


def run(name, seed=0, steps=200):
    rng = np.random.default_rng(seed)
    training, held_out = (scatter(images, rng) for images, _ in common.digits(seed))
    init_key, train_key = jax.random.split(jax.random.key(seed))
    return common.train(
        lambda params, batch, key: squared_errors(params, batch, READOUTS[name]).mean(),
        common.init_convnet(init_key, 1, 8, 1, width=5),
        training,
        train_key,
        steps=steps,
        learning_rate=1e-2,
        evaluate=lambda params: jnp.sqrt(squared_errors(params, held_out, READOUTS[name])).mean(),
        label=name,
        batch_size=32,
    )[1]


if __name__ == "__main__":
    args = common.command_line(__doc__, steps=200)
    print("Held-out distance from the true centre during training, in pixels")
    curves = {name: run(name, args.seed, args.steps) for name in READOUTS}
    common.save_curves(curves, "held-out error in pixels", args.plots / "keypoints.png")
