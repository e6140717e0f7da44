"""Times jax_relax beside its peers on whichever device JAX has, and prints Markdown tables."""

import argparse
import functools
import itertools
import json
import os
from pathlib import Path

# PyTorch shares the accelerator.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax

import jax_relax as rx
from benchmarks.timings import peers
from benchmarks.timings.timing import Jax, race

CLASSES = (8, 128, 1024, 4096, 32_768)


def normal(seed, shape, scale=1, dtype="float32"):
    return (scale * jax.random.normal(jax.random.key(seed), shape)).astype(dtype)


def on_logits(entrants, shape, scale=1, dtype="float32"):
    return race(entrants, [normal(0, shape, scale, dtype)], normal(1, shape, dtype=dtype))


def grid(entrants, size, scales=(1,)):
    for dtype, scale, classes in itertools.product(("float32", "bfloat16"), scales, CLASSES):
        shape = size // classes, classes
        yield (
            f"{classes:,} classes, scale {scale}, {dtype}",
            on_logits(entrants, shape, scale, dtype),
        )


def sparse_map(alpha, size):
    """`jax.nn.softmax` computes something else, and is raced as a yardstick."""
    yardstick = Jax(jax.nn.softmax, mass_only=True)
    return grid(peers.sparse_map(alpha) | {"jax.nn.softmax": yardstick}, size, (1, 0.05))


def channels(size):
    for count in 2, 3, 8, 21:
        shape = max(1, size // (count * 64 * 64)), count, 64, 64
        yield f"one_hot, {shape}", on_logits(peers.one_hot(axis=1), shape)


def k_hot(size):
    for k, classes, times in (2, 4, 2), (8, 256, 1), (32, 16_384, 4), (2048, 16_384, 1):
        shape = max(1, times * size // classes), classes
        label, (forward, both) = f"{k:,} of {classes:,}, {shape[0]:,} rows", peers.k_hot(k, classes)
        yield f"{label}, forward only", race(forward, [normal(0, shape)], None)
        yield label, on_logits(both, shape)


def gate(size):
    for dtype in "float32", "bfloat16":
        yield dtype, on_logits(peers.gate(), (size // 1024, 1024), dtype=dtype)


def quantize(size):
    steps = {"one step": (), "a step for each of 1,024 channels": (1024,)}
    for dtype, (label, shape) in itertools.product(("float32", "bfloat16"), steps.items()):
        x, cotangent = (normal(seed, (size // 1024, 1024), dtype=dtype) for seed in range(2))
        step = 0.3 + normal(2, shape, 0.03)
        yield f"{label}, {dtype}", race(peers.quantize(), [x, step], cotangent)


def order(size, entrants=peers.order):
    for name, length in itertools.product(("rank", "sort"), (16, 1024, 2**15, 2**20)):
        # Few rows, since softjax holds a square matrix for each.
        shape = max(1, size // 32 // length), length
        yield f"{name}, {shape[0]:,} x {length:,}", on_logits(entrants(name, length), shape)


def gather(size):
    queries = size // 256
    for dtype in "float32", "bfloat16":
        inputs = [normal(2, (512, 512), dtype=dtype), normal(0, (queries, 512), dtype=dtype)]
        label = f"{queries:,} queries, table 512 x 512, {dtype}"
        yield label, race(peers.gather(), inputs, inputs[1])
        yield f"{label}, forward only", race(peers.gather(), inputs, None)


def lookup(size, entrants=peers.lookup):
    for hard, (queries, keys) in itertools.product((True, False), [(4096, 4096), (1024, 32_768)]):
        inputs = [normal(seed, (n, 64), 0.5) for seed, n in enumerate((queries, keys, keys))]
        label = f"{'hard' if hard else 'soft'}, {queries:,} queries, {keys:,} keys of width 64"
        yield label, race(entrants(hard), inputs, inputs[0])


def auto(size):
    """What fitting the temperature costs, in the functions that do so by default."""

    def nearest(hard):
        return peers.temperatures(functools.partial(rx.lookup, score="l2", hard=hard))

    yield from order(size, lambda name, _: peers.temperatures(getattr(rx, name)))
    for label, row in lookup(size, nearest):
        yield f"l2 lookup, {label}", row


def attention(size):
    if peers.ON_GPU:
        shapes = (4, 2048, 8, 64), (2, 8192, 8, 64), (1, 8192, 8, 128)
    else:
        shapes = (1, 1024, 4, 64), (4, 1024, 8, 64), (1, 4096, 4, 64)
    for shape in shapes:
        query, key, value, cotangent = (normal(seed, shape) for seed in range(4))
        # Each value sums to 1, so that the mass of softmax's weights can be checked too.
        value = (value - value.mean(axis=-1, keepdims=True)) / 8 + 1 / shape[-1]
        *inputs, cotangent = (x.astype("bfloat16") for x in (query, key, value, cotangent))
        batch, tokens, heads, _ = shape
        entrants = peers.attention(dense=batch * heads * tokens**2 <= 2**28)
        yield f"{list(shape)}, bfloat16", race(entrants, inputs, cotangent)


def attention_limits(size):
    shape = (2, 8192, 8, 64) if peers.ON_GPU else (1, 4096, 4, 64)
    *inputs, cotangent = (normal(seed, shape, dtype="bfloat16") for seed in range(4))
    yield f"{list(shape)}, bfloat16", race(peers.attention_limits(), inputs, cotangent)


def eager(size):
    logits = normal(0, (32, 128))
    yield "one_hot of 32 x 128", race(peers.eager(), [logits], None)
    yield "the same with its gradient", race(peers.eager(), [logits], logits)


def scaling(size):
    entrants = {
        "sparsemax": Jax(rx.sparsemax),
        "one_hot": Jax(rx.one_hot, mass_only=True),
        "jax.nn.softmax": Jax(jax.nn.softmax, mass_only=True),
    }
    # Every size must be past the caches, and past the point where each call maps fresh memory.
    rows = max(size // 1024, 10_000)
    for shape in (rows, 1024), (10 * rows, 1024), (rows, 10_240):
        yield f"{shape[0]:,} x {shape[1]:,}", on_logits(entrants, shape)


SUITES = {
    "sparsemax": lambda size: sparse_map(2, size),
    "entmax15": lambda size: sparse_map(1.5, size),
    "one_hot": lambda size: grid(peers.one_hot(), size),
    "gumbel_softmax": lambda size: grid(peers.gumbel_softmax(), size),
    "nchw": channels,
    "k_hot": k_hot,
    "gate": gate,
    "quantize": quantize,
    "order": order,
    "gather": gather,
    "lookup": lookup,
    "auto": auto,
    "attention": attention,
    "attention_limits": attention_limits,
    "eager": eager,
    "scaling": scaling,
}


def cell(result):
    if "note" in result:
        return result["note"]
    if result["compile_s"] is None:
        return f"{result['ms']:.3g}"
    return f"{result['ms']:.3g} ({result['compile_s']:.2f} s, {result['temporary_mib']:.0f} MiB)"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SUITES, default=list(SUITES))
    default_size = 2**20 if jax.default_backend() == "cpu" else 2**25
    parser.add_argument("--size", type=int, default=default_size, help="logits per call")
    parser.add_argument("--json", type=Path, help="also write the results here, for plots/speed.py")
    args = parser.parse_args()

    device = jax.devices()[0].device_kind
    print(f"jax {jax.__version__} on {device}; {args.size:,} logits per call.")
    print("Milliseconds for value and gradient (compile time, XLA's temporary memory).")
    if peers.MISSING:
        print(f"Not installed, so left out: {', '.join(peers.MISSING)}.")
    results = {}
    for suite in args.only:
        results[suite] = {}
        for setting, row in SUITES[suite](args.size):
            if not results[suite]:
                print(f"\n| {suite} | {' | '.join(row)} |\n|{'---|' * (len(row) + 1)}")
            print(f"| {setting} | {' | '.join(map(cell, row.values()))} |", flush=True)
            results[suite][setting] = row
        if args.json:
            args.json.write_text(json.dumps({"device": device, "results": results}, indent=1))


if __name__ == "__main__":
    main()
