"""Trains each small task with each method and temperature, and prints a table of the scores.

A cell is the median over the seeds, with their range. Only the gradient differs between rows.
"""

import argparse
import functools

import jax
import numpy as np
import optax

import jax_relax as rx
from benchmarks.experiments import tasks

TASKS = {"VAE": tasks.Vae, "Quantiser": tasks.Quantiser, "Game": tasks.Game, "Subset": tasks.Subset}
METHODS = {
    "softmax": rx.Softmax(),
    "entmax15": rx.Entmax(),
    "gumbel_softmax": rx.Gumbel(),
    "gumbel_rao": rx.GumbelRao(),
    "categorical": rx.Categorical(),
    "reinmax": rx.ReinMax(),
}
TEMPERATURES = (0.5, 1.0, 2.0)
BATCH_SIZE = 64


def example_loss(task, method, temperature, params, example, key):
    if method in METHODS:
        return task.loss(params, example, key, tasks.Relaxed(METHODS[method], temperature))[0]
    if method == "subset":
        return task.loss(params, example, key, tasks.ExactSubset(temperature))[0]
    return rx.expectation(lambda key: task.loss(params, example, key, tasks.Sampled())[0])(key)


def train(task, method, temperature, seed):
    """The task's score after Adam."""
    optimizer = optax.adam(task.learning_rate)
    examples = jax.tree.map(jax.numpy.asarray, task.examples)

    def loss(params, key):
        batch_key, noise_key = jax.random.split(key)
        picks = jax.random.choice(batch_key, len(jax.tree.leaves(examples)[0]), (BATCH_SIZE,))
        each = functools.partial(example_loss, task, method, temperature, params)
        return tasks.mean_over(jax.tree.map(lambda x: x[picks], examples), noise_key, each)

    def update(carry, key):
        params, state = carry
        updates, state = optimizer.update(jax.grad(loss)(params, key), state)
        return (optax.apply_updates(params, updates), state), None

    init_key, train_key, test_key = jax.random.split(jax.random.key(seed), 3)
    params, keys = task.init(init_key), jax.random.split(train_key, task.steps)
    (params, _), _ = jax.lax.scan(update, (params, optimizer.init(params)), keys)
    return task.score(params, test_key)


@functools.partial(jax.jit, static_argnums=(0, 1))
def train_each(task, method, temperature, seeds):
    return jax.vmap(functools.partial(train, task, method, temperature))(seeds)


def cell(task, method, temperature, seeds):
    if method == "subset" and not isinstance(task, tasks.Subset):
        return ""
    scores = np.percentile(train_each(task, method, temperature, seeds), [50, 0, 100])
    return "{:.{d}f} ({:.{d}f}-{:.{d}f})".format(*scores, d=task.decimals)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    names = [*METHODS, "subset", "expectation"]
    parser.add_argument("--methods", nargs="+", choices=names, default=names)
    args = parser.parse_args()
    chosen, seeds = [TASKS[name]() for name in args.tasks], np.arange(args.seeds)
    print(f"| Method | Temperature | {' | '.join(args.tasks)} |\n|{'---|' * (len(chosen) + 2)}")
    for method in args.methods:
        for temperature in [None] if method == "expectation" else TEMPERATURES:
            cells = [cell(task, method, temperature, seeds) for task in chosen]
            print(f"| `{method}` | {temperature or ''} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
