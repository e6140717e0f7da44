"""Measures each estimator's bias and standard deviation with `rx.compare_methods`, or its cost.

Each loss is a random function of the one-hot samples of three 8-class variables, so its true
gradient is a sum over 512 outcomes. The figures are means over five such problems.
"""

import argparse
import collections
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np

import jax_relax as rx
from benchmarks.timings.timing import Jax, race

VARIABLES, CLASSES, PROBLEMS = 3, 8, 5
METHODS = {
    "gumbel_softmax": rx.Gumbel(),
    "Gumbel(Sparsemax())": rx.Gumbel(rx.Sparsemax()),
    "gumbel_rao": rx.GumbelRao(),
    "categorical": rx.Categorical(),
    "reinmax": rx.ReinMax(),
    "softmax": rx.Softmax(),
    "sparsemax": rx.Sparsemax(),
    "entmax15": rx.Entmax(),
    "perturbed": rx.Perturbed(),
}
TEMPERATURES = (1.0, 0.3)
CURVES = {"Square": jnp.square, "Cosine": jnp.cos}


def compare(curve, seed, draws):
    rng, size = np.random.default_rng(seed), VARIABLES * CLASSES
    shapes = (VARIABLES, CLASSES), (size, size), (size,)
    logits, matrix, target = (np.float32(rng.standard_normal(shape)) for shape in shapes)

    def loss(sample):
        return jnp.mean(curve(jnp.matmul(sample.ravel(), matrix, precision="highest") - target))

    options = {"methods": METHODS.values(), "temperatures": TEMPERATURES, "num_samples": draws}
    return rx.compare_methods(loss, logits, key=jax.random.key(seed), **options)


def print_errors(draws):
    names, found = {m: name for name, m in METHODS.items()}, collections.defaultdict(list)
    for title, curve in CURVES.items():
        for seed in range(PROBLEMS):
            for row in compare(curve, seed, draws).rows:
                found[names.get(row.method, row.method), row.temperature, title].append(row)

    columns = [f"{title}: bias | std | cosine" for title in CURVES]
    print(f"| Method | Temperature | {' | '.join(columns)} |\n|{'---|' * (3 * len(columns) + 2)}")
    for name, temperature in [("expectation", None), *itertools.product(METHODS, TEMPERATURES)]:
        cells = [cells_of(found[name, temperature, title]) for title in CURVES]
        print(f"| `{name}` | {temperature or ''} | {' | '.join(cells)} |")


def cells_of(rows):
    figures = [(row.bias, row.bias_error**2, row.std, row.cosine) for row in rows]
    bias, variance, std, cosine = np.mean(figures, axis=0)
    return f"{bias:.2f} ± {np.sqrt(variance / len(rows)):.2f} | {std:.1f} | {cosine:.2f}"


def print_costs():
    """The time of a value and gradient at 256 x 1,024, over that of `"softmax"`."""
    key = jax.random.key(0)
    entrants = {
        name: Jax(functools.partial(rx.one_hot, method=method, key=key), mass_only=True)
        for name, method in METHODS.items()
    }
    logits, cotangent = jax.random.normal(key, (2, 256, 1024))
    times = race(entrants, [logits], cotangent)
    print("| Method | Cost |\n|---|---|")
    for name, result in times.items():
        print(f"| `{name}` | {result['ms'] / times['softmax']['ms']:.1f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=20_000)
    parser.add_argument("--costs", action="store_true", help="time the methods instead")
    args = parser.parse_args()
    if args.costs:
        print_costs()
    else:
        print_errors(args.draws)


if __name__ == "__main__":
    main()
