"""Counts what an H100 would run for each value and gradient, with no GPU, in Markdown tables."""

import argparse
import itertools
import math
import time
from functools import partial

from benchmarks.compilation import cards  # isort: skip (it sets JAX's environment)

import jax
import jax.numpy as jnp

import jax_relax as rx
from benchmarks.timings.peers import KEY, idiom
from benchmarks.timings.timing import value_and_gradient

SIZE = 2**25
Type = jax.ShapeDtypeStruct


def cell(function, *inputs, **fixed):
    """The traffic is a multiple of the first input's bytes. `fixed` inputs get no gradient."""

    def step(inputs, fixed, cotangent):
        return value_and_gradient(partial(function, **fixed), inputs, cotangent)

    start = time.perf_counter()
    result = jax.eval_shape(function, *inputs, **fixed)
    compiled = cards.H100.compile(step, inputs, fixed, Type(result.shape, result.dtype))
    seconds, counts = time.perf_counter() - start, cards.count(compiled)
    traffic = counts.bytes / (math.prod(inputs[0].shape) * inputs[0].dtype.itemsize)
    memory = compiled.memory_analysis().temp_size_in_bytes / 2**20
    return f"{traffic:.1f}, {counts.kernels}, {counts.waits} ({seconds:.0f} s, {memory:.0f} MiB)"


def rows(classes, dtype="float32"):
    return Type((SIZE // classes, classes), dtype)


def sparse_maps(lengths):
    for classes, dtype in itertools.product(lengths, ("float32", "bfloat16")):
        logits = rows(classes, dtype)
        where = Type(logits.shape, bool)
        yield (
            f"{classes:,} classes, {dtype}",
            {
                "sparsemax": cell(rx.sparsemax, logits),
                "masked": cell(rx.sparsemax, logits, where=where),
                "entmax-1.5": cell(rx.entmax, logits),
                "masked entmax": cell(rx.entmax, logits, where=where),
                "jax.nn.softmax": cell(jax.nn.softmax, logits),
            },
        )


def choices(_):
    def sampled(logits):
        return idiom(logits + jax.random.gumbel(KEY, logits.shape))

    def pair(ours, theirs, *inputs, **fixed):
        return {"ours": cell(ours, *inputs, **fixed), "plain": cell(theirs, *inputs, **fixed)}

    def cross_entropy(logits, labels):
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], -1)[:, 0]

    for classes in 8, 1024, 32_768:
        yield f"one_hot, {classes:,} classes", pair(rx.one_hot, idiom, rows(classes))
    logits, gumbel = rows(1024), partial(rx.gumbel_softmax, KEY, hard=True)
    yield "hard gumbel_softmax", pair(gumbel, sampled, logits)
    yield "entmax at alpha 1.3", pair(partial(rx.entmax, alpha=1.3), jax.nn.softmax, logits)
    for loss in rx.sparsemax_loss, rx.entmax_loss:
        yield loss.__name__, pair(loss, cross_entropy, logits, labels=Type(logits.shape[:1], "i4"))
    for method in "softmax", "sparsemax":
        k_hot = partial(rx.k_hot, k=8, method=method)
        yield f"k_hot, k = 8 of 256, {method}", pair(k_hot, jax.nn.softmax, rows(256))
    for ours, theirs, shape in [
        (rx.one_hot, idiom, (24, 21, 256, 256)),
        (rx.sparsemax, jax.nn.softmax, (64, 2, 512, 512)),
    ]:
        functions = partial(ours, axis=1), partial(theirs, axis=1)
        yield f"{ours.__name__}, NCHW {shape}", pair(*functions, Type(shape, "float32"))


def tables(_):
    for dtype in "float32", "bfloat16":
        inputs = Type((16_384, 8192), dtype), Type((8192, 512), dtype)
        yield (
            f"gather, 16,384 queries, table 8,192 x 512, {dtype}",
            {
                "ours": cell(lambda logits, values: rx.gather(values, logits), *inputs),
                "plain": cell(lambda logits, values: idiom(logits) @ values, *inputs),
            },
        )
        inputs = [Type((16_384, 64), dtype)] * 3
        for hard, weights in (True, idiom), (False, jax.nn.softmax):
            yield (
                f"{'hard' if hard else 'soft'} lookup, 16,384 queries and keys, {dtype}",
                {
                    "ours": cell(partial(rx.lookup, hard=hard), *inputs),
                    "plain": cell(lambda q, k, v, f=weights: f(q @ k.T) @ v, *inputs),
                },
            )


def steps(_):
    yield "gate", {"ours": cell(rx.gate, rows(1024))}
    quantize = partial(rx.quantize, low=-8, high=7)
    yield "quantize", {"ours": cell(quantize, rows(1024), Type((1024,), "float32"))}
    for function, length in itertools.product((rx.rank, rx.sort), (1024, 2**20)):
        fixed = partial(function, temperature=1.0)
        yield f"{function.__name__}, {length:,} items", {"ours": cell(fixed, rows(length))}


def attention(_):
    for shape in (4, 2048, 8, 64), (2, 8192, 8, 64):
        attend = partial(rx.dot_product_attention, is_causal=True)
        yield f"{list(shape)}, bfloat16", {"ours": cell(attend, *[Type(shape, "bfloat16")] * 3)}


def fused(lengths):
    """Needs the triton extra."""
    entmax = partial(rx.entmax, implementation="fused")
    attend = partial(rx.dot_product_attention, is_causal=True, implementation="fused")

    def three_ways(function, *inputs, **mask):
        def learned(*inputs):
            return function(*inputs[:-1], temperature=inputs[-1])

        with cards.H100.kernels():
            return {
                "plain": cell(function, *inputs),
                "masked": cell(function, *inputs, **mask),
                "learned temperature": cell(learned, *inputs, Type((), "float32")),
            }

    for classes, dtype in itertools.product(lengths, ("float32", "bfloat16")):
        logits = rows(classes, dtype)
        row = three_ways(entmax, logits, where=Type(logits.shape, bool))
        yield f"{classes:,} classes, {dtype}", row
    shape = 64, 2, 512, 512
    row = three_ways(partial(entmax, axis=1), Type(shape, "float32"), where=Type(shape, bool))
    yield f"NCHW {shape}", row
    for shape in (4, 2048, 8, 64), (2, 8192, 8, 64):
        inputs, lengths = [Type(shape, "bfloat16")] * 3, Type(shape[:1], "int32")
        yield (
            f"attention, {list(shape)}",
            three_ways(attend, *inputs, key_value_seq_lengths=lengths),
        )


SUITES = {
    "sparse": sparse_maps,
    "choices": choices,
    "tables": tables,
    "steps": steps,
    "attention": attention,
    "fused": fused,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SUITES, default=list(SUITES)[:-1])
    lengths = [8, 128, 1000, 8192, 131_072]
    parser.add_argument("--classes", nargs="+", type=int, default=lengths, help="for the maps")
    args = parser.parse_args()

    print(f"jax {jax.__version__}, compiled for an H100; about {SIZE:,} logits per call.")
    print("Traffic over the first input's bytes, kernels, waits (compile time, temporary memory).")
    for suite in args.only:
        for count, (setting, row) in enumerate(SUITES[suite](args.classes)):
            if count == 0:
                print(f"\n| {suite} | {' | '.join(row)} |\n|{'---|' * (len(row) + 1)}")
            print(f"| {setting} | {' | '.join(row.values())} |", flush=True)


if __name__ == "__main__":
    main()
