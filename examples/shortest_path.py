"""Learns what each cell of a grid costs from its image, given only the grid's cheapest path.

A cell shows a digit and costs one more than it. Paths run from corner to corner, and SciPy finds
them. Plain JAX cannot differentiate that call, so the plain version's costs stay untrained.
"""

import common
import jax
import jax.numpy as jnp
import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

import jax_relax as rx

SIDE = 5
CELLS = np.indices((SIDE, SIDE)).reshape(2, -1).T
NEIGHBOURS = csr_array(np.abs(CELLS[:, None] - CELLS).sum(axis=-1) == 1)


def cheapest_path(costs):
    """1 for each cell on it. The cells of the grid are flattened."""
    to_enter = np.float64(costs)[NEIGHBOURS.indices]
    graph = csr_array((to_enter, NEIGHBOURS.indices, NEIGHBOURS.indptr))
    previous = dijkstra(graph, indices=0, return_predecessors=True)[1]
    path, cell = np.zeros(len(costs), np.float32), len(costs) - 1
    while cell >= 0:
        path[cell], cell = 1, previous[cell]
    return path


def solve(scores):
    # Scores are negated costs. The gradient shifts them, and Dijkstra needs them positive.
    costs = jnp.maximum(-scores, 1e-3)
    for_each_grid = np.vectorize(cheapest_path, [np.float32], signature="(n)->(n)")
    return jax.pure_callback(for_each_grid, scores, costs, vmap_method="expand_dims")


SOLVERS = {
    "plain callback": lambda scores, key: solve(jax.lax.stop_gradient(scores)),
    "blackbox": rx.through_solver(solve),
    "imle": rx.through_solver(solve, method="imle", temperature=0.1),
}


def draw_grids(labels, count, seed):
    """For each grid, the image of each cell and the cheapest path."""
    picks = np.random.default_rng(seed).integers(len(labels), size=(count, SIDE**2))
    return picks, np.stack([cheapest_path(labels[cells] + 1) for cells in picks])


def run(name, seed=0, steps=500):
    (images, labels), (test_images, test_labels) = common.digits(seed)
    test_picks, test_paths = draw_grids(test_labels, 300, seed)
    init_key, train_key = jax.random.split(jax.random.key(seed))

    def score(network, cells):
        return -jax.nn.softplus(common.mlp(network, cells)[..., 0])

    def loss(network, batch, key):
        scores = score(network, jnp.asarray(images)[batch[0]])
        paths = jax.vmap(SOLVERS[name])(scores, key=jax.random.split(key, len(scores)))
        return jnp.mean(jnp.square(paths - batch[1]))

    def share_cheapest(network):
        detour = jax.vmap(solve)(score(network, test_images[test_picks])) - test_paths
        return jnp.mean(jnp.sum(detour * (test_labels[test_picks] + 1), axis=-1) == 0)

    return common.train(
        loss,
        common.init_mlp(init_key, 64, 64, 1, gain=2),
        draw_grids(labels, 3000, seed),
        train_key,
        steps=steps,
        learning_rate=3e-3,
        evaluate=share_cheapest,
        label=name,
        batch_size=32,
    )[1]


if __name__ == "__main__":
    args = common.command_line(__doc__, steps=500)
    print("Share of held-out grids in which the path found is a cheapest one")
    curves = {name: run(name, args.seed, args.steps) for name in SOLVERS}
    common.save_curves(curves, "cheapest paths found", args.plots / "shortest_path.png")
