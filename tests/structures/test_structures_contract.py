"""The contract suite's own checks of transforms, devices and dtypes, on the structures."""

import contract_checks as checks
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checking import assert_close
from contract_cases import LOGITS, Case, over
from structure_cases import knapsack

import jax_relax as rx


def with_score(choice, score):
    score = jnp.where(score == -jnp.inf, 0, score)
    return jnp.concatenate([choice.reshape(len(choice), 8), score[:, None]], axis=-1)


def as_matrices(x, where, *shape):
    return x.reshape(len(x), *shape), jnp.broadcast_to(where, x.shape).reshape(len(x), *shape)


def span(x, v, **options):
    found = rx.span(x, v[..., 0], max_length=3, **options)
    return with_score(found.inside + 2 * found.start, found.score)


def viterbi(x, v, where=True, **options):
    x, where = as_matrices(x, where, 4, 2)
    return with_score(*rx.viterbi(x, v[:, None, :2, :2], lengths=3, where=where, **options))


def align(x, v, where=True, **options):
    x, where = as_matrices(x, where, 2, 4)
    return with_score(*rx.align(x, where=where, **options))


def subset(x, v, **options):
    return with_score(*rx.subset(x, 3, **options))


def packing(x, v, *, key, where=True, **options):
    def one(x):
        return knapsack(x, np.int32([1, 2, 3, 1, 2, 3, 1, 2]), 4, **options)

    return with_score(*jax.vmap(one)(jnp.where(where, x, -jnp.inf)))


SPAN, VITERBI, ALIGN, SUBSET, PACKING = CASES = [
    Case("span", span),
    Case("viterbi", viterbi, hard=True),
    Case("align", align),
    Case("subset", subset, "categorical", hard=True),
    Case("dynamic_program", packing, hard=True),
]
SPARSE = Case("viterbi", viterbi, "entmax1.3")
# They share their rules, so a check that compiles slowly takes only some.
CHECKS = {
    checks.mapping_over_any_argument_matches_a_loop: [SUBSET],
    checks.scan_checkpoint_and_forward_mode_agree: [ALIGN, SUBSET],
    checks.the_default_is_a_custom_vjp: [ALIGN, PACKING],
    checks.exports_for_cuda_and_tpu_without_callbacks: [SUBSET],
    checks.pmap_and_shard_map_with_replicated_parameters: CASES,
    checks.no_step_makes_a_nan: [ALIGN, SUBSET],
    checks.no_key_is_used_twice: [SUBSET],
}


@pytest.mark.parametrize(
    ("check", "case"),
    [
        pytest.param(
            check, case, id=f"{check.__name__}-{case}", marks=pytest.mark.xdist_group(str(case))
        )
        for check, cases in CHECKS.items()
        for case in cases
    ],
)
def test_contract(check, case):
    check(case)


@over(CASES)
def test_dtypes_and_an_empty_batch(case, float64):
    checks.result_and_gradient_dtypes(case)
    assert case(LOGITS[:0], checks.VALUES[:0]).shape == (0, 9)


@over([SPARSE])
def test_sparse_derivatives_match_finite_differences(case, float64):
    checks.soft_derivatives_match_finite_differences(case)


@over([SPAN, VITERBI, SUBSET, PACKING])
def test_explicit_meshes(case):
    checks.on_mesh(case, jax.sharding.AxisType.Explicit, jax.P("x"))


def test_exports_with_a_symbolic_batch():
    score = jax.jit(lambda x: rx.subset(x, 3, hard=False).choice)
    exported = jax.export.export(score)(jax.export.symbolic_args_specs(LOGITS, "b, _"))
    assert_close(exported.call(LOGITS), score(LOGITS))
