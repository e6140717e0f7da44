"""Trains rankings with `rx.rank` at its default temperature and at fixed ones, on three seeds.

One task ranks 957 digits by their cosine to a query, so that those of its class come first. The
other is that of `examples/sort_numbers.py`.
"""

import contextlib
import functools
import io

import common
import jax
import jax.numpy as jnp
import sort_numbers

import jax_relax as rx

DOCUMENTS, TEMPERATURES = 957, ("auto", 1, 0.05)


def cosines(encoder, queries, documents):
    a, b = (common.mlp(encoder, x) for x in (queries, documents))
    a, b = (x / jnp.linalg.norm(x, axis=-1, keepdims=True) for x in (a, b))
    return a @ b.T


def ndcg(ranks, relevant):
    ideal = jnp.arange(DOCUMENTS) < relevant.sum(axis=-1, keepdims=True)
    best = jnp.sum(ideal / jnp.log2(2 + jnp.arange(DOCUMENTS)), axis=-1)
    return jnp.mean(jnp.sum(relevant / jnp.log2(2 + ranks), axis=-1) / best)


def rank_cosines(temperature, seed):
    (images, labels), held_out = common.digits(seed)
    init_key, train_key = jax.random.split(jax.random.key(seed))

    def quality(encoder, batch, **options):
        ranks = rx.rank(cosines(encoder, batch[0], images[:DOCUMENTS]), descending=True, **options)
        return ndcg(ranks, batch[1][:, None] == labels[:DOCUMENTS])

    return common.train(
        lambda encoder, batch, _: -quality(encoder, batch, temperature=temperature),
        common.init_mlp(init_key, 64, 64, 16, gain=2),
        (images[DOCUMENTS:], labels[DOCUMENTS:]),
        train_key,
        steps=300,
        learning_rate=3e-3,
        evaluate=lambda encoder: quality(encoder, held_out, hard=True),
        label="",
        batch_size=32,
    )[1]


def sort_five(temperature, seed):
    return sort_numbers.run(functools.partial(rx.rank, temperature=temperature), seed=seed)


def main():
    print("| Temperature | NDCG of cosines | Five numbers in exact order |\n|---|---|---|")
    for temperature in TEMPERATURES:
        with contextlib.redirect_stdout(io.StringIO()):
            cells = [
                ", ".join(f"{task(temperature, seed)[-1][1]:.3f}" for seed in range(3))
                for task in (rank_cosines, sort_five)
            ]
        print(f"| {temperature} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
