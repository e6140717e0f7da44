"""Trains a policy to fetch a parcel and bring it home, in a grid world of integers.

The episode is written with plain `jax.random.categorical`, and knows nothing of gradients.
`rx.expectation` wraps the loss of the whole batch, and credits each action to its own episode.
"""

import common
import jax
import jax.numpy as jnp
import numpy as np

import jax_relax as rx

SIZE, HORIZON, STARTS = 5, 20, 32
PARCEL, HOME = np.array([0, 4]), np.array([3, 1])
MOVES = np.array([[0, 1], [1, 0], [0, -1], [-1, 0]])
METHODS = ("plain", "expectation")


def episode(key, policy, start):
    """The return: a half for the parcel, and a half for bringing it home in time."""

    def step(state, key):
        position, has_parcel, is_home = state
        action = jax.random.categorical(key, policy[has_parcel.astype(int), *position])
        position = jnp.clip(position + jnp.asarray(MOVES)[action], 0, SIZE - 1)
        has_parcel |= jnp.all(position == PARCEL)
        return (position, has_parcel, is_home | has_parcel & jnp.all(position == HOME)), None

    (_, has_parcel, is_home), _ = jax.lax.scan(
        step, (start, False, False), jax.random.split(key, HORIZON)
    )
    return 0.5 * has_parcel + 0.5 * is_home


def mean_return(key, policy, starts):
    keys = jax.random.split(key, len(starts))
    return jax.vmap(episode, (0, None, 0))(keys, policy, starts).mean()


def loss(policy, starts, key, method):
    objective = rx.expectation(mean_return) if method == "expectation" else mean_return
    return -objective(key, policy, starts)


def run(method, seed=0, steps=150):
    starts = np.indices((SIZE, SIZE)).reshape(2, -1).T
    train_key, test_key = jax.random.split(jax.random.key(seed))
    return common.train(
        lambda *args: loss(*args, method),
        jnp.zeros((2, SIZE, SIZE, len(MOVES))),
        starts,
        train_key,
        steps=steps,
        learning_rate=0.05,
        evaluate=lambda policy: mean_return(test_key, policy, np.tile(starts, (40, 1))),
        label=method,
        batch_size=STARTS,
    )[1]


if __name__ == "__main__":
    args = common.command_line(__doc__, steps=150)
    print("Mean return during training (1 is best)")
    curves = {method: run(method, args.seed, args.steps) for method in METHODS}
    common.save_curves(curves, "mean return", args.plots / "policy_gradient.png")
