"""Learn which run of digits to add up, when only the sum is supervised.

Each row of 12 digits holds one 3 and, later, one 7, and its target is the sum from the one to the
other. A network scores each image as a start and as an end, and the chosen digits' values are
added. With two `jnp.argmax` calls the network gets no gradient and never learns.
"""

import common
import jax
import jax.numpy as jnp
import numpy as np

import jax_relax as rx

LENGTH, FIRST, LAST = 12, 3, 7
METHODS = ("argmax", "softmax", "categorical")


def make_rows(images, labels, count, rng):
    """Images `[count, 12, 64]`, their values, and 1 inside each row's true run."""
    picks = rng.choice(np.flatnonzero(~np.isin(labels, (FIRST, LAST))), (count, LENGTH))
    ends = np.sort(rng.random((count, LENGTH)).argsort()[:, :2])
    for places, label in zip(ends.T, (FIRST, LAST), strict=True):
        picks[np.arange(count), places] = rng.choice(np.flatnonzero(labels == label), count)
    inside = (ends[:, :1] <= np.arange(LENGTH)) & (np.arange(LENGTH) <= ends[:, 1:])
    return images[picks], np.float32(labels[picks]), np.float32(inside)


def point(params, images, method, key=None):
    """1 at each position of the chosen run."""
    start, end = jnp.unstack(common.mlp(params, images), axis=-1)
    if method != "argmax":
        return rx.span(start, end, method=method, key=key).inside
    first, last = start.argmax(-1, keepdims=True), end.argmax(-1, keepdims=True)
    return jnp.float32((first <= jnp.arange(LENGTH)) & (jnp.arange(LENGTH) <= last))


def run(method, seed=0, steps=500):
    """The curve of the share of held-out rows whose best span is exactly the true run."""
    rng, (seen, held_out) = np.random.default_rng(seed), common.digits(seed)
    images, values, inside = make_rows(*seen, 4000, rng)
    test_images, _, test_inside = make_rows(*held_out, 500, rng)

    def loss(params, batch, key):
        images, values, sums = batch
        return jnp.mean(((point(params, images, method, key) * values).sum(-1) - sums) ** 2)

    def accuracy(params):
        return jnp.mean((point(params, test_images, "softmax") == test_inside).all(-1))

    init_key, train_key = jax.random.split(jax.random.key(seed))
    params, data = common.init_mlp(init_key, 64, 32, 2), (images, values, (inside * values).sum(-1))
    label = "jnp.argmax" if method == "argmax" else method
    options = {"steps": steps, "learning_rate": 1e-2, "evaluate": accuracy, "label": label}
    return common.train(loss, params, data, train_key, **options)[1]


if __name__ == "__main__":
    args = common.command_line(__doc__, steps=500)
    print("Share of held-out rows with exactly the right run, during training")
    curves = {method: run(method, args.seed, args.steps) for method in METHODS}
    common.save_curves(curves, "exact runs", args.plots / "span_sum.png")
