"""Sorts five two-digit numbers from their images. Only their order is supervised, never a value."""

import functools

import common
import jax
import jax.numpy as jnp
import numpy as np

import jax_relax as rx

ORDERS = {
    "plain argsort": lambda scores, **_: jnp.argsort(jnp.argsort(scores)),
    "rx.rank": rx.rank,
    "SoftSort matrix": rx.permutation_matrix,
}


def draw_sets(labels, count, seed):
    """For each set, the images of five numbers as `[5, 2]` indices, and the numbers."""
    picks = np.random.default_rng(seed).integers(len(labels), size=(count, 5, 2))
    return picks, labels[picks] @ np.array([10, 1])


def score(scorer, images, picks):
    return common.mlp(scorer, images[picks].reshape(-1, 5, 128))[..., 0]


def loss(scorer, batch, key, images, order):
    picks, numbers = batch
    # At a low temperature, the numbers give their exact order, and equal ones share their places.
    truth = order(numbers, temperature=1e-3)
    return jnp.mean(jnp.square(order(score(scorer, images, picks)) - truth), dtype=float)


def run(order, name="", seed=0, steps=2000):
    (images, labels), (test_images, test_labels) = common.digits(seed)
    picks, numbers = draw_sets(test_labels, 2000, seed)
    init_key, train_key = jax.random.split(jax.random.key(seed))

    def exactly_right(scorer):
        order = jnp.argsort(score(scorer, test_images, picks))
        return jnp.mean(jnp.all(jnp.diff(jnp.take_along_axis(numbers, order, -1)) >= 0, axis=-1))

    return common.train(
        functools.partial(loss, images=jnp.asarray(images), order=order),
        common.init_mlp(init_key, 128, 64, 1, gain=2),
        draw_sets(labels, 100_000, seed),
        train_key,
        steps=steps,
        learning_rate=3e-3,
        evaluate=exactly_right,
        label=name,
        batch_size=32,
    )[1]


if __name__ == "__main__":
    args = common.command_line(__doc__, steps=2000)
    print("Share of held-out sets in exactly the right order")
    curves = {name: run(order, name, args.seed, args.steps) for name, order in ORDERS.items()}
    common.save_curves(curves, "orders exactly right", args.plots / "sort_numbers.png")
