"""Infer a discrete type for every edge of a graph, supervised only through a second network.

Particles of like charge repel, unlike ones attract, and neutral ones do nothing. The first network
gives `[B, N, N, 3]` logits; the second turns the one-hot types into a force on each particle.
With `jnp.argmax` the first network receives no gradient.
"""

import functools

import common
import jax
import jax.numpy as jnp
import numpy as np

import jax_relax as rx

NUM_PARTICLES, NUM_TYPES = 5, 3


def simulate(count, rng):
    charges = rng.integers(-1, 2, (count, NUM_PARTICLES))
    positions = rng.standard_normal((count, NUM_PARTICLES, 2))
    offsets = positions[:, :, None] - positions[:, None]
    forces = np.einsum("bi,bj,bijd->bid", charges, charges, offsets)
    return np.eye(3, dtype=np.float32)[charges + 1], np.float32(offsets), np.float32(forces)


def plain_one_hot(logits):
    return jax.nn.one_hot(jnp.argmax(logits, axis=-1), logits.shape[-1])


def loss(params, batch, key, one_hot):
    charges, offsets, forces = batch
    pairs = jnp.concatenate(jnp.broadcast_arrays(charges[:, :, None], charges[:, None]), axis=-1)
    types = one_hot(common.mlp(params["edges"], pairs))  # [B, N, N, 3]
    predicted = jnp.einsum("bijt,t,bijd->bid", types, params["strengths"], offsets)
    return jnp.mean((predicted - forces) ** 2)


def run(label, one_hot, seed=0, steps=500):
    rng = np.random.default_rng(seed)
    training, held_out = simulate(4000, rng), simulate(500, rng)
    init_key, train_key = jax.random.split(jax.random.key(seed))
    params = {
        "edges": common.init_mlp(init_key, 6, 32, NUM_TYPES),
        "strengths": jnp.linspace(-0.1, 0.1, NUM_TYPES),
    }
    return common.train(
        functools.partial(loss, one_hot=one_hot),
        params,
        training,
        train_key,
        steps=steps,
        learning_rate=1e-2,
        evaluate=lambda params: loss(params, held_out, None, plain_one_hot),
        label=label,
    )[1]


if __name__ == "__main__":
    args = common.command_line(__doc__, steps=500)
    print("Held-out squared error of the forces during training")
    choices = {"jnp.argmax": plain_one_hot, "rx.one_hot": rx.one_hot}
    curves = {name: run(name, one_hot, args.seed, args.steps) for name, one_hot in choices.items()}
    common.save_curves(curves, "held-out squared error", args.plots / "edge_types.png")
