"""What an H100 would run for a value and gradient. A count is not a timing.

The GPU forms rest on `platforms.fused` and on barriers, which change no result, so only these
limits notice their loss. They are the counts of the pinned JAX. Lower one that a change beats.
"""

import math
import re
from functools import partial

import jax
import pytest

import jax_relax as rx
from benchmarks.compilation import cards
from benchmarks.timings.peers import KEY
from benchmarks.timings.timing import value_and_gradient

Type = jax.ShapeDtypeStruct

pytestmark = pytest.mark.optimised


def compile_step(function, inputs, fixed, **options):
    def step(inputs, fixed, cotangent):
        return value_and_gradient(partial(function, **fixed), inputs, cotangent)

    result = jax.eval_shape(function, *inputs, **fixed)
    return cards.H100.compile(step, inputs, fixed, Type(result.shape, result.dtype), **options)


def assert_within(compiled, first_input, traffic, kernels, waits):
    """The traffic is a multiple of the first input's bytes, to one decimal."""
    counts = cards.count(compiled)
    moved = round(counts.bytes / math.prod(first_input.shape) / first_input.dtype.itemsize, 1)
    assert moved <= traffic and counts.kernels <= kernels and counts.waits <= waits, (moved, counts)


def rows(classes, dtype="float32"):
    return Type((2**25 // classes, classes), dtype)


def at_1(function, *args, **options):
    return partial(function, *args, temperature=1.0, **options)


MASK, LABELS = {"where": rows(1000, bool)}, {"labels": Type(rows(1024).shape[:1], "int32")}
# The function, its input, its other arrays, and the traffic, kernels and waits.
FORMS = {
    # The compiler of jax 0.11 splits this chain. That of jax 0.12 makes it (5.0, 2, 0).
    "sparsemax by pairs": (at_1(rx.sparsemax), rows(8), {}, (37.3, 20, 0)),
    "sparsemax": (at_1(rx.sparsemax), rows(128), {}, (6.0, 6, 1)),
    "sparsemax by a loop": (at_1(rx.sparsemax), rows(131_072), {}, (9.2, 24, 1)),
    "masked entmax": (at_1(rx.entmax), rows(1000, "bfloat16"), MASK, (7.5, 7, 1)),
    "sparsemax_loss": (rx.sparsemax_loss, rows(1024), LABELS, (4.0, 6, 1)),
    "one_hot": (at_1(rx.one_hot), rows(1024), {}, (6.0, 5, 0)),
    "channels": (at_1(rx.one_hot, axis=1), Type((24, 21, 256, 256), "float32"), {}, (8.8, 6, 0)),
    "gumbel_softmax": (at_1(rx.gumbel_softmax, KEY, hard=True), rows(1024), {}, (8.0, 9, 0)),
    "k_hot": (at_1(rx.k_hot, k=8), rows(256), {}, (8.8, 12, 1)),
    "gate": (at_1(rx.gate), rows(1024), {}, (5.0, 2, 0)),
    "rank": (at_1(rx.rank), rows(1024), {}, (61.7, 47, 0)),
    "sort": (at_1(rx.sort), rows(1024), {}, (121.4, 59, 0)),
    "two channels": (at_1(rx.sparsemax, axis=1), Type((64, 2, 512, 512), "f4"), {}, (8.2, 3, 0)),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_gpu_form_keeps_its_counts(name):
    function, logits, fixed, limits = FORMS[name]
    assert_within(compile_step(function, [logits], fixed), logits, *limits)


def gather(logits, table, **options):
    return rx.gather(table, logits, batch_dims=0, temperature=1.0, **options)


TABLE = [(16_384, 8192), (8192, 512)]
PRODUCTS = {
    "gather": (gather, TABLE, (8.6, 9, 0)),
    "soft gather": (partial(gather, hard=False), TABLE, (17.6, 14, 1)),
    "lookup": (at_1(rx.lookup), [(16_384, 64)] * 3, (8282.3, 242, 0)),
    "attention": (
        at_1(rx.dot_product_attention, method="softmax"),
        [(4, 2048, 8, 64)] * 3,
        (703.2, 22, 0),
    ),
}


@pytest.mark.parametrize(("dtype", "half"), [("bfloat16", "bf16"), ("float16", "f16")])
@pytest.mark.parametrize("name", PRODUCTS)
def test_half_precision_products_are_on_the_tensor_cores(name, dtype, half, tmp_path):
    function, shapes, limits = PRODUCTS[name]
    inputs = [Type(shape, dtype) for shape in shapes]
    compiled = compile_step(
        function, inputs, {}, xla_dump_to=str(tmp_path), xla_dump_emitter_re="^(llvm|ptx)$"
    )
    assert_within(compiled, inputs[0], *limits)
    ptx = "".join(path.read_text() for path in tmp_path.glob("*.ptx"))
    assert re.search(rf"mma\S*\.f32\.{half}\.{half}", ptx)
