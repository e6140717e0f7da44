"""The rows of `device.py`. Each is a function that returns its figures, and a note to print."""

import importlib.metadata
from functools import partial

import jax
import numpy as np

import jax_relax as rx
from benchmarks.compilation import calls
from benchmarks.timings import peers, speed
from benchmarks.timings.timing import Jax, race
from jax_relax._core.arguments.implementations import kernels_run_here

PACKAGES = ("jax", "jaxlib", "flax", "optax", "scikit-learn", "jax-triton", "triton")
# Of the norm. By default, a GPU rounds the product that steers a float32 gradient to 11 bits.
TOLERANCES = {"float32": 5e-3, "bfloat16": 5e-2, "float16": 1e-2}
# Rounding moves a few keys across the edge of the support.
ATTENTION_TOLERANCE = 0.1
SMALL_CALLS = ("one_hot", "nnx.Gate")


def describe(small):
    """The machine, and the names of each section's rows."""
    installed = {package.name.replace("_", "-") for package in importlib.metadata.distributions()}
    versions = {name: importlib.metadata.version(name) for name in PACKAGES if name in installed}
    device = jax.devices()[0]
    memory = (device.memory_stats() or {}).get("bytes_limit", 0)
    return {
        "note": f"{device.device_kind}; jax_relax {rx.__version__}; {versions}",
        "backend": jax.default_backend(),
        "workers": min(8, memory // 2**31),
        "rows": {section: list(rows(small)) for section, rows in SECTIONS.items()},
    }


def run(section, name, small):
    return SECTIONS[section](small)[name]()


def compare(found, expected, tolerance):
    """The largest error among the values and gradients, each as a share of its norm."""

    def error(a, b):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        # The inputs are near 1, so the floor matters only where the answer is zero.
        return np.linalg.norm(a - b) / max(np.linalg.norm(b), 1e-4)

    errors = jax.tree.leaves(jax.tree.map(error, found, expected))
    status = "ok" if np.max(errors) <= tolerance else "failed"
    note = f"error {np.max(errors):.1e} of an allowed {tolerance:g}"
    return {"status": status, "note": note, "errors": errors}


def against_xla(name, dtype):
    if not kernels_run_here():
        return {"status": "skipped", "note": "The kernels do not run on this device."}
    fused, plain = (calls.kernel_calls(way)[name] for way in ("fused", "xla"))
    found, expected = (jax.jit(call.step)(*call.inputs(dtype)) for call in (fused, plain))
    tolerance = ATTENTION_TOLERANCE if "attention" in name else TOLERANCES[dtype]
    return compare(found, expected, tolerance)


def against_the_cpu(call, dtype):
    step, inputs = jax.jit(call.step), call.inputs(dtype)
    devices = jax.devices()[0], jax.devices("cpu")[0]
    found, expected = (step(*jax.device_put(inputs, device)) for device in devices)
    return compare(found, expected, TOLERANCES[dtype])


def kernels(small):
    named = list(calls.kernel_calls("fused").items())[: 2 if small else None]
    return {
        f"{name}, {dtype}": partial(against_xla, name, dtype)
        for dtype in ("bfloat16", "float32", "float16")
        for name, call in named
        if dtype in call.dtypes
    }


def functions(small):
    """One dtype after another, so that every function is reached before time can run out."""
    return {
        f"{name}, {dtype}": partial(against_the_cpu, calls.CALLS[name], dtype)
        for dtype in calls.DTYPES[: 1 if small else None]
        for name in (SMALL_CALLS if small else calls.CALLS)
    }


def train(method):
    """Only a relaxation lets the pointer learn."""
    import pointer_decoder

    accuracy = pointer_decoder.run(method)[-1][1]
    is_as_expected = accuracy <= 0.65 if method == "argmax" else accuracy >= 0.9
    status = "ok" if is_as_expected else "failed"
    return {"status": status, "note": f"held-out accuracy {accuracy:.3f}", "accuracy": accuracy}


def demo(small):
    methods = ("softmax", "argmax", "gumbel_softmax", "sparsemax")[: 1 if small else None]
    return {f"pointer, {method}": partial(train, method) for method in methods}


def time_beside(yardstick, ours, shapes, dtype, result_shape=None):
    """Milliseconds for a value and gradient. The other sections check what is computed."""
    if "implementation" in getattr(ours, "keywords", ()) and not kernels_run_here():
        return {"status": "skipped", "note": "The kernels do not run on this device."}
    inputs = [speed.normal(seed, shape, dtype=dtype) for seed, shape in enumerate(shapes)]
    cotangent = speed.normal(9, result_shape or shapes[0], dtype=dtype)
    label, theirs = yardstick
    results = race({"ours": Jax(ours), label: Jax(theirs, is_compared=False)}, inputs, cotangent)
    note = "; ".join(f"{name} {speed.cell(result)}" for name, result in results.items())
    return {"note": f"milliseconds: {note}", "results": results}


def timings(small):
    size, tokens = (2**12, 64) if small else (2**25, 2048)
    backend = "cudnn" if peers.ON_GPU else "xla"
    softmax, idiom = ("jax.nn.softmax", jax.nn.softmax), ("idiom", peers.idiom)
    attention = partial(jax.nn.dot_product_attention, is_causal=True, implementation=backend)
    attend = partial(rx.dot_product_attention, is_causal=True)

    def rows(yardstick, function, classes, dtype="float32"):
        return partial(time_beside, yardstick, function, [(size // classes, classes)], dtype)

    def heads(function, *shape):
        yardstick = f"softmax attention by {backend}", attention
        return partial(time_beside, yardstick, function, [shape] * 3, "bfloat16")

    def gather(dtype):
        ours, theirs = (peer.function for peer in peers.gather().values())
        shapes = [(512, 512), (size // 512, 512)]
        return partial(time_beside, ("idiom", theirs), ours, shapes, dtype, shapes[1])

    def beside_its_idiom(entrants):
        return rows(("idiom", entrants["idiom"].function), entrants["ours"].function, 1024)

    def fused(function):
        return partial(function, implementation="fused")

    found = {
        "one_hot, 1,024 classes": rows(idiom, rx.one_hot, 1024),
        "fused sparsemax, 1,024 classes": rows(softmax, fused(rx.sparsemax), 1024),
        "attention": heads(attend, 4, tokens, 8, 64),
        "fused attention": heads(fused(attend), 4, tokens, 8, 64),
        "gather, bfloat16": gather("bfloat16"),
    }
    if small:
        return found
    return found | {
        "sparsemax, 1,024 classes": rows(softmax, rx.sparsemax, 1024),
        "hard gumbel_softmax": beside_its_idiom(peers.gumbel_softmax()),
        "gather, float32": gather("float32"),
        "fused attention, 8,192 tokens, width 128": heads(fused(attend), 1, 8192, 8, 128),
        "entmax, 4,096 classes, bfloat16": rows(softmax, rx.entmax, 4096, "bfloat16"),
        "fused entmax, 4,096 classes, bfloat16": rows(softmax, fused(rx.entmax), 4096, "bfloat16"),
        "sparsemax, 8 classes": rows(softmax, rx.sparsemax, 8),
        "sparsemax, 32,768 classes": rows(softmax, rx.sparsemax, 32_768),
        "fused sparsemax, 32,768 classes": rows(softmax, fused(rx.sparsemax), 32_768),
        "gate": beside_its_idiom(peers.gate()),
        "k_hot, 8 of 256": rows(softmax, partial(rx.k_hot, k=8), 256),
        "sort, 1,024 items": rows(("jnp.sort", jax.numpy.sort), rx.sort, 1024),
    }


SECTIONS = {"kernels": kernels, "functions": functions, "demo": demo, "timings": timings}
