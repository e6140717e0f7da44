"""Measures each estimator's bias, variance and cost against an exactly enumerated gradient.

The loss is a random quadratic in the one-hot samples of three independent 8-class variables, so
its expectation is a sum over 512 outcomes. Bias and spread are relative to the true gradient's
norm, and averaged over ten such problems.
"""

import argparse
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from timing import Jax, race

import jax_relax as rx

VARIABLES, CLASSES, PROBLEMS = 3, 8, 10
OUTCOMES = np.eye(CLASSES)[list(itertools.product(range(CLASSES), repeat=VARIABLES))]
METHODS = {
    "softmax": rx.Softmax(),
    "sparsemax": rx.Sparsemax(),
    "entmax15": rx.Entmax(),
    "perturbed": rx.Perturbed(),
    "gumbel_softmax": rx.Gumbel(),
    "Gumbel(Sparsemax())": rx.Gumbel(rx.Sparsemax()),
    "gumbel_rao": rx.GumbelRao(),
    "categorical": rx.Categorical(),
    "reinmax": rx.ReinMax(),
}
TEMPERATURES = (1.0, 0.3)


def make_problem(seed):
    rng, size = np.random.default_rng(seed), VARIABLES * CLASSES
    shapes = (VARIABLES, CLASSES), (size, size), (size,)
    return [np.float32(rng.standard_normal(shape)) for shape in shapes]


def quadratic(choice, matrix, target):
    flat = choice.reshape(*choice.shape[:-2], -1)
    return jnp.mean((jnp.matmul(flat, matrix, precision="highest") - target) ** 2, axis=-1)


@jax.jit
@jax.grad
def true_gradient(logits, *coefficients):
    probability = jnp.exp(jnp.sum(OUTCOMES * jax.nn.log_softmax(logits), axis=(1, 2)))
    return jnp.sum(probability * quadratic(OUTCOMES, *coefficients))


@functools.partial(jax.jit, static_argnums=(0, 1))
def bias_and_spread(method, draws, temperature, key, logits, *coefficients):
    def loss(logits):
        choice = rx.one_hot(logits, method=method, temperature=temperature, key=key)
        return quadratic(choice, *coefficients).sum()

    estimates = jax.grad(loss)(jnp.broadcast_to(logits, (draws, *logits.shape)))
    truth = true_gradient(logits, *coefficients)
    errors = jnp.linalg.norm(estimates.mean(axis=0) - truth), jnp.sqrt(estimates.var(axis=0).sum())
    return jnp.stack(errors) / jnp.linalg.norm(truth)


def relative_costs():
    """The time of a value and gradient at 256 x 1,024, over that of `"softmax"`."""
    key = jax.random.key(0)
    peers = {
        name: Jax(functools.partial(rx.one_hot, method=method, key=key), mass_only=True)
        for name, method in METHODS.items()
    }
    logits, cotangent = jax.random.normal(key, (2, 256, 1024))
    times = race(peers, [logits], cotangent)
    return {name: result["ms"] / times["softmax"]["ms"] for name, result in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=20_000)
    draws, costs = parser.parse_args().draws, relative_costs()
    columns = [f"{what} at {t:g}" for t in TEMPERATURES for what in ("Bias", "Spread")]
    print(f"| Method | {' | '.join(columns)} | Cost |\n|{'---|' * (len(columns) + 2)}")
    for name, method in METHODS.items():
        errors = [
            [
                bias_and_spread(method, draws, t, jax.random.key(seed), *make_problem(seed))
                for seed in range(PROBLEMS)
            ]
            for t in TEMPERATURES
        ]
        cells = " | ".join(f"{error:.2f}" for error in np.mean(errors, axis=1).ravel())
        print(f"| `{name}` | {cells} | {costs[name]:.1f} |", flush=True)


if __name__ == "__main__":
    main()
