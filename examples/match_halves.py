"""Matches the top halves of six digits to their shuffled bottom halves.

Two encoders give a score for each pair, and the loss is the squared error of the hard matching.
"""

import common
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_relax as rx

DIGITS = 6


def hungarian(scores):
    rows, columns = optax.assignment.hungarian_algorithm(-scores)
    return jnp.zeros_like(scores).at[rows, columns].set(1)


MATCHERS = {
    "plain Hungarian": jax.vmap(hungarian),
    "rx.match": rx.match,
    "through_solver": jax.vmap(rx.through_solver(hungarian)),
}


def draw_sets(images, count, seed):
    """For each set, which images it holds, and the order of their bottom halves."""
    rng = np.random.default_rng(seed)
    picks = np.stack([rng.choice(len(images), DIGITS, replace=False) for _ in range(count)])
    return picks, rng.permuted(np.tile(np.arange(DIGITS), (count, 1)), axis=1)


def match_and_truth(encoders, images, sets, name):
    picks, shuffle = sets
    tops = common.mlp(encoders["top"], images[picks, :32])
    bottoms = common.mlp(encoders["bottom"], images[jnp.take_along_axis(picks, shuffle, -1), 32:])
    return MATCHERS[name](tops @ bottoms.mT), jax.nn.one_hot(shuffle, DIGITS).mT


def run(name, seed=0, steps=1000):
    images, test_images = (jnp.asarray(part[0]) for part in common.digits(seed))
    test_sets = draw_sets(test_images, 1000, seed)
    top_key, bottom_key, train_key = jax.random.split(jax.random.key(seed), 3)

    def loss(encoders, sets, key):
        return optax.squared_error(*match_and_truth(encoders, images, sets, name)).mean()

    def share_matched(encoders):
        matching, truth = match_and_truth(encoders, test_images, test_sets, "plain Hungarian")
        return jnp.sum(matching * truth, axis=-1).mean()

    encoders = {
        "top": common.init_mlp(top_key, 32, 64, 16, gain=2),
        "bottom": common.init_mlp(bottom_key, 32, 64, 16, gain=2),
    }
    return common.train(
        loss,
        encoders,
        draw_sets(images, 30_000, seed),
        train_key,
        steps=steps,
        learning_rate=3e-3,
        evaluate=share_matched,
        label=name,
    )[1]


if __name__ == "__main__":
    args = common.command_line(__doc__, steps=1000)
    print("Share of held-out halves matched correctly")
    curves = {name: run(name, args.seed, args.steps) for name in MATCHERS}
    common.save_curves(curves, "halves matched", args.plots / "match_halves.png")
