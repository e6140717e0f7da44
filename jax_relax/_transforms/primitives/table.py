"""One rule for each primitive. Nothing else in the transforms knows a primitive by its name."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_relax._elementwise.where import where
from jax_relax._transforms.graph import axes, jaxprs
from jax_relax._transforms.graph.program import Step
from jax_relax._transforms.graph.rule import Rule
from jax_relax._transforms.graph.rule import Trait as T
from jax_relax._transforms.primitives import choices, thresholds

_ALL, _FIRST, _REST = slice(None), slice(1), slice(1, None)


def _rule(batch: Any, *traits: T, params: str = "", **fields: Any) -> Rule:
    """`batch` gives the batch axes. A step that is `LINEAR` works on floats as it is."""
    fields |= {"axes": batch} if batch else {}
    fields |= {} if "on_floats" in fields or T.LINEAR not in traits else _AS_IT_IS
    return Rule(frozenset(traits), params=tuple(params.split()), **fields)


def _each(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


def _entrywise(numpy: Callable[..., Any] | None, *traits: T, **fields: Any) -> Rule:
    return _rule(axes.same, *traits, numpy=numpy, is_elementwise=True, **fields)


def _comparison(numpy: Callable[..., Any], symbol: str, *traits: T, **fields: Any) -> Rule:
    discrete = functools.partial(thresholds.comparison, symbol=symbol)
    return _entrywise(numpy, *traits or [T.INEQUALITY], discrete=discrete, **fields)


def _rounding(numpy: Callable[..., Any], function: str) -> Rule:
    discrete = functools.partial(thresholds.rounding, function=function)
    return _entrywise(numpy, T.FLAT, discrete=discrete)


def _reduction(*traits: T, **fields: Any) -> Rule:
    return _rule(axes.reduced, *traits, params="axes", **fields)


def _scatter(write: Callable[[Array, Array], Array], *traits: T, **fields: Any) -> Rule:
    fields |= {"params": "dimension_numbers mode", "indexed": slice(1, 2), "write": write}
    return _rule(axes.scattered, *traits, **fields)


def _truncated_division(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


def _selection(which: np.ndarray, *cases: np.ndarray) -> np.ndarray:
    return np.choose(which.astype(int), cases, mode="clip")


def _differ(step: Step, a: Array, b: Array) -> Array:
    """On floats, logic is the polynomial that agrees with it at 0 and 1."""
    return lax.add(a, b) - 2 * lax.mul(a, b)


def _same(step: Step, a: Array, b: Array) -> Array:
    return 1 - _differ(step, a, b)


def _blend(step: Step, which: Array, *cases: Array) -> Array:
    """The gradient of `which` is the gap to the next case."""
    result = cases[0]
    for number, case in enumerate(cases[1:]):
        flags = which if len(cases) == 2 else jnp.clip(which - number, 0, 1)
        result = where(flags, case, result, forward_mode=True)
    return result


def _dot(step: Step, a: Array, b: Array) -> Array:
    return lax.dot_general(a, b, step.params["dimension_numbers"], step.params["precision"])


def _scatter_add(step: Step, target: Array, indices: Array, updates: Array) -> Array:
    """The primitive holds its own addition, traced for integers."""
    numbers, mode = step.params["dimension_numbers"], step.params["mode"]
    return lax.scatter_add(target, indices, updates, numbers, mode=mode)


def _sliced(step: Step, position: int) -> list[slice]:
    starts, limits, strides = step.params.values()
    return list(map(slice, starts, limits, strides or [1] * len(starts)))


def _split_off(step: Step, position: int) -> list[slice]:
    """For `split`, and for `unstack`, whose pieces all have size 1."""
    sizes = step.params.get("sizes", [1] * len(step.outputs))
    start = sum(sizes[:position])
    return [slice(None)] * step.params["axis"] + [slice(start, start + sizes[position])]


_AS_IT_IS: dict[str, Any] = {"on_floats": lambda step, *args: step.bind(*args)[0]}
_ORDERED, _LOGIC = (T.LINEAR, T.MONOTONE), (T.LINEAR, T.LOGIC)
_POLE, _CUT = (T.SINGULAR, T.POLE), (T.SINGULAR, T.CUT)

MERGE = _rule(None, T.LINK, T.MERGE, moved=_ALL)
RESIZE = _rule(None, T.LINK, moved=_ALL)  # A piece of its input, or put together from such pieces.
LOOP_EXIT = _rule(None, T.LINK, T.MERGE, T.SELECT, moved=_REST, indexed=_FIRST)
BRANCH = dataclasses.replace(LOOP_EXIT, numpy=_selection)
UNKNOWN = _rule(None, T.UNKNOWN)

RULES: dict[str, Rule] = {
    # Control flow. The capitalised names are those of classes.
    **_each("jit call closed_call core_call eval_jaxpr", _rule(None, T.CALL, params="jaxpr")),
    **_each("remat2 RematTraced", _rule(None, T.CHECKPOINT, params="jaxpr policy")),
    **_each(
        "custom_jvp_call custom_vjp_call CustomJVPTraced CustomVJPTraced",
        _rule(None, T.CUSTOM_RULE, params="jaxpr"),
    ),
    "custom_vmap_call": _rule(None, T.CUSTOM_VMAP, params="jaxpr"),
    "shard_map": _rule(None, T.SHARD_MAP, params="jaxpr mesh check_vma"),
    "cond": _rule(None, T.COND, params="branches"),
    "scan": _rule(None, T.SCAN, params="jaxpr length reverse unroll"),
    "while": _rule(None, T.WHILE, params="cond_jaxpr cond_nconsts body_jaxpr body_nconsts"),
    # Choices.
    "argmax": _reduction(T.COMPETITION, signs=(1,), discrete=choices.argmax),
    "argmin": _reduction(T.COMPETITION, signs=(-1,), discrete=choices.argmax),
    "top_k": _rule(axes.across, T.COMPETITION, params="axis", discrete=choices.top_k),
    "approx_top_k": _rule(
        None, T.COMPETITION, params="reduction_dimension is_max_k", discrete=choices.top_k
    ),
    "sort": _rule(
        axes.across,
        *(T.COMPETITION, T.SORT, T.SEPARATE),
        params="dimension num_keys",
        discrete=choices.sort,
    ),
    **_each(
        "pure_callback io_callback",
        _rule(None, T.CALLBACK, T.FLAT, T.MIXES, discrete=choices.callback),
    ),
    # Thresholds.
    "gt": _comparison(np.greater, ">"),
    "ge": _comparison(np.greater_equal, ">="),
    **_each("lt lt_to", _comparison(np.less, "<")),
    **_each("le le_to", _comparison(np.less_equal, "<=")),
    **_each(
        "eq eq_to",
        _comparison(np.equal, "==", T.EQUALITY, *_LOGIC, on_floats=_same),
    ),
    "ne": _comparison(np.not_equal, "!=", T.EQUALITY, *_LOGIC, on_floats=_differ),
    "is_finite": _entrywise(np.isfinite, T.CHECK),
    "sign": _entrywise(np.sign, T.SIGN, T.FLAT, discrete=thresholds.sign),
    "round": _rounding(np.round, "round"),
    "floor": _rounding(np.floor, "floor"),
    "ceil": _rounding(np.ceil, "ceil"),
    "convert_element_type": _entrywise(
        lambda x: x,
        *(T.CAST, T.RELAYOUT, T.KEEPS_FLAGS, *_ORDERED),
        on_floats=lambda _, x: x,
        discrete=thresholds.cast,
    ),
    "stop_gradient": _entrywise(lambda x: x, T.STOP_GRADIENT, T.FLAT),
    **_each("bitcast_convert_type nextafter", _rule(axes.leading, T.FLAT)),
    # Arithmetic and logic.
    **_each("add add_any", _entrywise(np.add, T.ADD, *_ORDERED, signs=(1, 1))),
    "sub": _entrywise(np.subtract, T.ADD, *_ORDERED, signs=(1, -1)),
    "neg": _entrywise(np.negative, T.ADD, *_ORDERED, signs=(-1,)),
    "mul": _entrywise(np.multiply, T.PRODUCT, T.KEEPS_FLAGS, *_ORDERED),
    "div": _entrywise(_truncated_division, T.QUOTIENT, *_POLE, T.MONOTONE, **_AS_IT_IS),
    "rem": _entrywise(np.fmod, T.WRAPS, **_AS_IT_IS),
    "max": _entrywise(np.maximum, T.CLIP, T.KEEPS_FLAGS, **_AS_IT_IS),
    "min": _entrywise(np.minimum, T.CLIP, T.KEEPS_FLAGS, **_AS_IT_IS),
    "clamp": _entrywise(lambda low, x, high: np.clip(x, low, high), T.CLIP, **_AS_IT_IS),
    "abs": _entrywise(np.abs, T.ABS, **_AS_IT_IS),
    "square": _entrywise(np.square, T.SQUARE, **_AS_IT_IS),
    "integer_pow": _entrywise(lambda x, y: x**y, params="y", **_AS_IT_IS),
    "pow": _entrywise(np.float_power, T.POWER, *_POLE, T.CUT),
    "and": _entrywise(np.bitwise_and, *_LOGIC, on_floats=lambda _, a, b: lax.mul(a, b)),
    "or": _entrywise(np.bitwise_or, *_LOGIC, on_floats=lambda _, a, b: 1 - lax.mul(1 - a, 1 - b)),
    "xor": _entrywise(np.bitwise_xor, *_LOGIC, on_floats=_differ),
    "not": _entrywise(np.invert, *_LOGIC, on_floats=lambda _, a: 1 - a),
    "select_n": _entrywise(_selection, T.SELECT, T.LINEAR, moved=_REST, on_floats=_blend),
    "exp": _entrywise(np.exp, T.EXP, T.SINGULAR, T.MONOTONE),
    "tanh": _entrywise(np.tanh, T.MONOTONE),
    "logistic": _entrywise(lambda x: 1 / (1 + np.exp(-x)), T.SIGMOID, T.MONOTONE),
    **{
        name: _entrywise(getattr(np, name), T.LOG, *_CUT, T.MONOTONE)
        for name in ("log", "log2", "log1p")
    },
    **{name: _entrywise(getattr(np, name), *_CUT, T.MONOTONE) for name in ("sqrt", "cbrt")},
    **{name: _entrywise(getattr(np, name), T.SINGULAR, T.MONOTONE) for name in ("exp2", "expm1")},
    **{name: _entrywise(getattr(np, name)) for name in ("sin", "cos", "tan", "sinh", "cosh")},
    **{name: _entrywise(np.vectorize(getattr(math, name), [float])) for name in ("erf", "erfc")},
    **_each("atan2 atan2pi", _entrywise(None, T.SINGULAR, T.WRAPS)),
    "rsqrt": _entrywise(lambda x: x**-0.5, *_POLE, T.CUT, T.MONOTONE),
    **{
        name: _entrywise(getattr(np, name), *_CUT)
        for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh")
    },
    **_each(
        """asinpi acospi atanpi sinpi cospi tanpi
        exp2m1 log2p1 erf_inv lgamma digamma polygamma igamma igammac igamma_grad_a zeta
        regularized_incomplete_beta bessel_i0e bessel_i1e""",
        _entrywise(None, T.SINGULAR),
    ),
    **_each("real imag conj complex", _entrywise(None, T.PARTS)),
    **_each(
        """fma fmuladd one_minus_square reduce_precision mulhi clz
        shift_left shift_right_logical shift_right_arithmetic population_count""",
        _entrywise(None),
    ),
    # Reductions and products.
    "reduce_sum": _reduction(T.SUM, T.LINEAR),
    "reduce_prod": _reduction(T.KEEPS_FLAGS, T.LINEAR),
    "reduce_and": _reduction(*_LOGIC, on_floats=lambda s, a: a.prod(s.params["axes"])),
    "reduce_or": _reduction(*_LOGIC, on_floats=lambda s, a: 1 - (1 - a).prod(s.params["axes"])),
    "reduce_xor": _reduction(),
    "reduce": _rule(axes.reduced, params="dimensions"),
    "reduce_max": _reduction(T.EXTREME, T.COMPETITION, signs=(1,), **_AS_IT_IS),
    "reduce_min": _reduction(T.EXTREME, T.COMPETITION, signs=(-1,), **_AS_IT_IS),
    "cumsum": _rule(axes.across, T.CUMSUM, T.LINEAR, params="axis reverse"),
    "cumprod": _rule(axes.across, T.KEEPS_FLAGS, T.LINEAR, params="axis"),
    **_each("cummax cummin", _rule(axes.across, params="axis", **_AS_IT_IS)),
    "cumlogsumexp": _rule(axes.across, T.COMPETITION, params="axis"),
    "dot_general": _rule(
        axes.contracted,
        *(T.DOT, T.MIXES, T.LINEAR),
        params="dimension_numbers precision",
        on_floats=_dot,
    ),
    "conv_general_dilated": _rule(axes.convolved, T.MIXES, params="dimension_numbers"),
    "reduce_window_sum": _rule(axes.pooled, params="window_dimensions padding"),
    **_each(
        "reduce_window_max reduce_window_min",
        _rule(axes.pooled, T.COMPETITION, params="window_dimensions padding"),
    ),
    **_each(
        """ragged_dot_general scaled_dot fft cholesky cholesky_update eig eigh
        geqp3 geqrf hessenberg householder_product lu lu_pivots_to_permutation ormqr qr schur svd
        symmetric_product triangular_solve tridiagonal tridiagonal_solve custom_linear_solve
        CustomRoot""",
        _rule(None, T.MIXES),
    ),
    # Rearrangements.
    **_each(
        """name CheckpointName sharding_constraint layout_constraint relayout device_put
        optimization_barrier with_memory_space_constraint stage""",
        _entrywise(lambda x: x, T.SEPARATE, moved=_ALL),
    ),
    "copy": _entrywise(lambda x: x, T.RELAYOUT, moved=_ALL),
    **_each("reshard pvary", _entrywise(lambda x: x, T.RESHARDS, moved=_ALL)),
    "broadcast_in_dim": _rule(
        axes.broadcast, T.RELAYOUT, T.BROADCAST, params="broadcast_dimensions", moved=_ALL
    ),
    "reshape": _rule(axes.reshaped, T.RELAYOUT, T.RESHAPE, params="dimensions", moved=_ALL),
    "squeeze": _rule(axes.reshaped, T.RELAYOUT, T.RESHAPE, moved=_ALL),
    "transpose": _rule(axes.transposed, T.RELAYOUT, params="permutation", moved=_ALL),
    "slice": _rule(
        axes.unresized, params="start_indices limit_indices strides", moved=_ALL, piece=_sliced
    ),
    "split": _rule(axes.unresized, params="axis sizes", moved=_ALL, piece=_split_off),
    "tile": _rule(axes.unresized, moved=_ALL),
    "concatenate": _rule(axes.unresized, T.CONCATENATION, params="dimension", moved=_ALL),
    "rev": _rule(axes.across, T.REVERSAL, params="dimensions", moved=_ALL),
    "stack": _rule(axes.stacked, T.STACK, params="axis", moved=_ALL),
    "unstack": _rule(axes.reduced, params="axis", moved=_ALL, piece=_split_off),
    "pad": _rule(axes.padded, params="padding_config", moved=_ALL),
    # Reads and writes.
    "gather": _rule(
        axes.gathered,
        params="dimension_numbers fill_value mode slice_sizes",
        moved=_FIRST,
        indexed=slice(1, 2),
    ),
    "dynamic_slice": _rule(axes.unresized, params="slice_sizes", moved=_FIRST, indexed=_REST),
    "dynamic_update_slice": _rule(
        axes.unresized, moved=slice(2), indexed=slice(2, None), write=lambda _, new: new
    ),
    "scatter": _scatter(lambda _, new: new, moved=slice(0, 3, 2)),
    "scatter-add": _scatter(jnp.add, T.LINEAR, on_floats=_scatter_add),
    "scatter-sub": _scatter(jnp.subtract),
    "scatter-mul": _scatter(jnp.multiply),
    "scatter-min": _scatter(jnp.minimum, T.COMPETITION),
    "scatter-max": _scatter(jnp.maximum, T.COMPETITION),
    **_each("swap addupdate", _rule(None, T.REF_WRITE)),
    # Sources.
    "iota": _rule(None, T.RANGE, params="dimension"),
    "platform_index": _rule(None, T.PLATFORM),
    "random_bits": _rule(axes.same, T.NOISE),
    **_each(
        "raw_bits random_gamma random_poisson rng_bit_generator rng_uniform", _rule(None, T.NOISE)
    ),
    **_each("random_split random_fold_in", _rule(axes.same, T.NEW_KEY)),
    **_each("random_clone random_wrap random_unwrap", _rule(axes.leading, T.SAME_KEY)),
    # These are continuous in their floats, and an index is not followed through them.
    **_each(
        """reduce_window polynomial
        select_and_gather_add select_and_scatter select_and_scatter_add random_gamma_grad
        random_seed threefry2x32
        threefry4x32 philox2x32 philox4x32 iota_2x32_shape to_edtype from_edtype
        psum psum_invariant pmax pmin pxor pmax_scatter pmin_scatter ppermute pbroadcast psend precv
        preduced all_gather all_gather_invariant all_gather_reduced all_to_all ragged_all_to_all
        reduce_scatter unreduced_psum unreduced_reduce_scatter axis_index
        new_ref empty_ref get freeze free_ref accum_grad_in_ref empty empty2 zeros_like broadcast_to
        create_token after_all dce_sink debug_callback debug_print check inspect_sharding
        dim_as_value dimension_size shape_assertion""",
        Rule(),
    ),
    # These run a program that is not opened.
    **_each(
        """composite linear_call custom_lin custom_jvp_call_jaxpr custom_partitioning remat_opt
        call_exported ffi_call run_state core_map pallas_call cudnn_fusion""",
        UNKNOWN,
    ),
}

_RECIPROCAL = dataclasses.replace(RULES["integer_pow"], traits=frozenset(_POLE))

# Functions of JAX that count as one step. Their insides say less than their names.
FUNCTIONS: dict[str, Rule] = {
    "searchsorted": _rule(None, T.BINS, discrete=thresholds.searchsorted),
    "digitize": _rule(None, T.BINS, discrete=thresholds.digitize),
    "heaviside": _rule(None, T.SIGN, T.FLAT, numpy=np.heaviside, discrete=thresholds.heaviside),
    "signbit": _entrywise(np.signbit, discrete=thresholds.signbit),
    "trunc": _rule(None, T.FLAT, discrete=functools.partial(thresholds.rounding, function="round")),
}


def rule_of(name: str, params: dict[str, Any], helper: str | None, parent: Step | None) -> Rule:
    """The rule for a primitive with these parameters, which may be a call of a `helper`."""
    rule = FUNCTIONS.get(helper or "") or RULES.get(name, UNKNOWN)
    if not params.keys() >= set(rule.params):
        return UNKNOWN
    if rule is RULES["integer_pow"] and params["y"] < 0:
        return _RECIPROCAL
    if rule is RULES["integer_pow"] and params["y"] == 2:
        return RULES["square"]
    is_test = rule.traits & {T.EQUALITY, T.INEQUALITY, T.SIGN}
    if is_test and parent and not parent.helpers.isdisjoint(jaxprs.DIVISIONS):
        return dataclasses.replace(rule, traits=rule.traits | {T.INNER}, discrete=None)
    return rule
