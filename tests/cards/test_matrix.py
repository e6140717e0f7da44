"""The value and gradient of every call compile, in each dtype and for each card."""

import functools
import itertools

import jax
import pytest

from benchmarks.compilation import calls
from benchmarks.compilation.cards import A100, H100, L4, T4

KERNEL_CALLS = calls.kernel_calls("fused")
# Where XLA's products are most particular.
IN_EVERY_SAMPLE = [("float16", H100), ("bfloat16", T4)]

pytestmark = pytest.mark.optimised


def matrix(named_calls, cards, always=lambda name: ()):
    """Every combination. The sample has each call, and takes its dtypes and cards in turn."""
    for turn, (name, call) in enumerate(named_calls.items()):
        cells = list(itertools.product(call.dtypes, cards))
        sample = always(name) or [cells[turn % len(cells)]]
        for dtype, card in cells:
            # One worker takes all of a call's cells, and so traces it once for each dtype.
            marks = [pytest.mark.xdist_group(str(turn))]
            marks += [] if (dtype, card) in sample else [pytest.mark.exhaustive]
            yield pytest.param(call, dtype, card, id=f"{name}-{dtype}-{card.name}", marks=marks)


def types_of(call, dtype):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), call.inputs(dtype))


def shapes(tree):
    return [(x.shape, x.dtype) for x in jax.tree.leaves(tree)]


@pytest.mark.parametrize(
    ("call", "dtype", "card"),
    [*matrix(calls.CALLS, [T4, L4, H100], lambda name: IN_EVERY_SAMPLE * (name in calls.PRODUCTS))],
)
def test_compiles_for_the_card_and_lowers_for_a_tpu(call, dtype, card):
    types = types_of(call, dtype)
    _, *gradients = card.compile(call.step, *types).out_info
    assert shapes(gradients) == shapes(types)
    assert "stablehlo" in lowered_for_a_tpu(call, dtype)


@functools.lru_cache(maxsize=1)
def lowered_for_a_tpu(call, dtype):
    traced = jax.jit(call.step).trace(*types_of(call, dtype))
    return traced.lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.parametrize(
    ("call", "dtype", "card"),
    [*matrix(KERNEL_CALLS, [L4, A100, H100], lambda name: [("bfloat16", L4)] * ("128" in name))],
)
def test_each_kernel_fits_the_cards_shared_memory(call, dtype, card):
    with card.kernels():
        assert "triton_kernel_call" in card.lower(call.step, *types_of(call, dtype)).as_text()


@pytest.mark.parametrize("name", KERNEL_CALLS)
def test_a_t4_takes_the_xla_path(name):
    call = KERNEL_CALLS[name]
    with T4.kernels():
        assert "triton_kernel_call" not in T4.lower(call.step, *types_of(call, "float16")).as_text()


def test_a_kernel_that_does_not_fit_is_noticed(monkeypatch):
    monkeypatch.setattr("jax_relax._kernels.attention._stages", lambda kernel, width: 3)
    call = KERNEL_CALLS["dot_product_attention, width 128"]
    # Another batch size, so that no other test has traced it.
    types = [x.update(shape=(3, *x.shape[1:])) for x in types_of(call, "bfloat16")]
    with L4.kernels(), pytest.raises(MemoryError, match="the L4 has 101376"):
        L4.lower(call.step, *types)
