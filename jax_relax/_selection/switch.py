"""The result of the branch that the logits choose."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jax_relax._core.arguments.checks import check_scores, is_inexact
from jax_relax._core.derivatives import recording, rules
from jax_relax._core.derivatives.spared import spare_if
from jax_relax._core.runtime.compiled import compiled
from jax_relax._core.runtime.jax_internals import without_closure
from jax_relax._core.temperature import Temperature
from jax_relax._methods.protocol import Method
from jax_relax._selection.choice import Choice
from jax_relax._selection.gather import gather_checked
from jax_relax._selection.options import Options
from jax_relax._selection.tables import PyTree, check_values

Branches = Sequence[Callable[[], PyTree]]


def switch(
    logits: ArrayLike,
    branches: Sequence[Callable[..., PyTree]],
    *operands: Any,
    method: str | Method = "softmax",
    temperature: Temperature = 1.0,
    where: ArrayLike | None = None,
    hard: bool = True,
    key: Array | None = None,
    forward_mode: bool = False,
) -> PyTree:
    """`branches[argmax(logits)](*operands)`, with a gradient for the logits too.

    It is `gather(stack([branch(*operands) for branch in branches]), logits, ...)`. A hard call
    that is not differentiated runs one branch; under `vmap` over the logits, as in `lax.switch`,
    all of them run. A derivative runs them all, to compare their results, but as in `lax.switch`
    only the chosen one passes a gradient to what it reads.

    Since a hard call's branches cannot change state, give dropout a key, and keep batch
    normalisation outside them.

    Liu, Simonyan and Yang (2019), [DARTS](https://arxiv.org/abs/1806.09055), choose a network's
    operations this way.

    Args:
        logits: Float scores `[N]`. For a batch of choices, use `vmap`.
        branches: `N` functions whose results have the same structure, shapes and dtypes. They may
            close over traced values. When hard, as in `lax.switch`, they cannot change state.
        *operands: The arguments of every branch.
        method: As in `one_hot`.
        temperature: As in `one_hot`.
        where: `[N]`, as in `one_hot`. With every branch masked, the result is zeros. A soft call
            whose mask is traced still differentiates a masked branch for what it closes over, so
            pass as an operand any array for which its slope may be infinite.
        hard: If False, return the weighted mean of the results.
        key: As in `one_hot`.
        forward_mode: As in `one_hot`.

    Returns:
        What a branch returns, with dtypes as in `gather`.

    Examples:
        >>> import jax, jax.numpy as jnp, jax_relax as rx
        >>> def apply(logits):
        ...     return rx.switch(logits, [jnp.negative, jnp.square], 3.0)
        >>> print(*jax.value_and_grad(apply)(jnp.zeros(2)))
        -3.0 [-3.  3.]
    """
    logits = check_scores("switch", logits, "jax.lax.switch")
    branches = _check(branches, logits)
    options = Options.check(logits.shape, -1, method, temperature, where, hard, key, forward_mode)
    if options.hard:
        calls = [functools.partial(_run, branch, operands) for branch in branches]
        results = _lazily_stacked(calls, logits, options)
    else:
        results = _all_stacked(branches, operands, _visible(logits, options), where)
    return gather_checked(results, logits, options, batch_dims=0)


def _check(branches: Any, logits: Array) -> list[Callable[..., PyTree]]:
    if not hasattr(branches, "__iter__") or not all(map(callable, listed := list(branches))):
        raise TypeError(f"branches must be a sequence of functions, got {branches!r}.")
    if logits.shape != (len(listed),):
        raise ValueError(
            f"logits must hold one score for each of the {len(listed)} branches, got shape "
            f"{logits.shape}. For a batch of choices, use vmap."
        )
    return listed


def _check_alike(results: Sequence[PyTree]) -> None:
    def described(result: PyTree) -> tuple[Any, list[str]]:
        leaves, structure = jax.tree.flatten(result)
        return structure, [f"{leaf.dtype}{list(leaf.shape)}" for leaf in leaves]

    first, *others = map(described, results)
    for position, other in enumerate(others, 1):
        if other != first:
            raise TypeError(
                "Every branch must return the same structure, shapes and dtypes, but branch 0 "
                f"returns {jax.tree.unflatten(*first)} and branch {position} returns "
                f"{jax.tree.unflatten(*other)}."
            )


def _own_copy(x: Array) -> Array:
    """An argument for the derivative rule."""
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return jax.random.clone(x)  # Branches may share a key, since only one result counts.
    # In jax 0.10 to 0.12, a `custom_vjp` under `checkpoint` fails on a vmapped NumPy array.
    return jnp.copy(x)


def _run(branch: Callable[..., PyTree], operands: tuple[Any, ...]) -> PyTree:
    return check_values(branch(*operands))


def _visible(logits: Array, options: Options) -> Array:
    """True for the branches that are not masked."""
    visible = logits != -jnp.inf
    return visible if options.where is None else visible & options.where.astype(bool)


def _live_if(live: Array, tree: Any) -> Any:
    """The same arrays, with derivatives only if `live`. Modules may hold state, and are left be."""

    def gated(x: Any) -> Any:
        is_differentiable = isinstance(x, jax.core.Tracer) and is_inexact(x)
        return jnp.where(live, x, lax.stop_gradient(x)) if is_differentiable else x

    containers = tuple, list, dict, jax.tree_util.Partial
    return jax.tree.map(gated, tree, is_leaf=lambda x: not isinstance(x, containers))


def _run_if(live: Array, branch: Callable[..., PyTree], operands: tuple[Any, ...]) -> PyTree:
    """A branch's result. Unless it is `live`, not even a NaN derivative passes through it."""
    result = _run(branch, _live_if(live, operands))
    return jax.tree.map(functools.partial(_live_if, live), result)


def _run_hard(call: Callable[[], PyTree], chosen: Array, visible: Array, forward: bool) -> PyTree:
    """A branch's result, whose NaN derivative is dropped unless the branch is chosen.

    A finite one stays, since the mixed second derivative with the logits reads it.
    """
    if forward:
        return _run_if(visible & (chosen | _has_finite_slope(call)), operator.call, (call,))

    def spared(x: Array) -> Array:
        return spare_if(~chosen, rules.batched_like(x, chosen)) if is_inexact(x) else x

    return _run_if(visible, operator.call, (jax.tree.map(spared, call),))


def _has_finite_slope(call: Callable[[], PyTree]) -> Array:
    """A `custom_jvp` must stay linear, so it cannot look for the NaN in its own tangents."""
    leaves, structure = jax.tree.flatten(jax.tree.map(_own_copy, lax.stop_gradient(call)))

    def with_floats(floats: list[Array | None]) -> PyTree:
        merged = (x if new is None else new for x, new in zip(leaves, floats, strict=True))
        return jax.tree.unflatten(structure, merged)()

    floats = [x if is_inexact(x) else None for x in leaves]
    tangents = jax.jvp(with_floats, (floats,), (jax.tree.map(jnp.zeros_like, floats),))[1]
    finite = (jnp.isfinite(x).all() for x in jax.tree.leaves(tangents) if is_inexact(x))
    return functools.reduce(operator.and_, finite, jnp.bool_(True))


def _stacked(results: Sequence[PyTree]) -> PyTree:
    _check_alike(results)
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *results)


def _all_stacked(
    branches: Sequence[Callable[..., PyTree]], operands: tuple[Any, ...], visible: Array, where: Any
) -> PyTree:
    """Every result. The branches may change state, so they cannot be traced for their closures.

    Only a mask that is known now can therefore keep a NaN derivative from what they close over.
    """
    known = [np.broadcast_to(mask, visible.shape) for mask in (visible, where) if _is_known(mask)]
    results = []
    for n, branch in enumerate(branches):
        result = _run_if(visible[n], branch, operands)
        results.append(result if all(mask[n] for mask in known) else lax.stop_gradient(result))
    return _stacked(results)


def _is_known(mask: Any) -> bool:
    leaves = jax.tree.leaves(mask)
    return bool(leaves) and not any(isinstance(x, jax.core.Tracer) for x in leaves)


def _lazily_stacked(calls: Branches, logits: Array, options: Options) -> PyTree:
    """Every result under a derivative. Otherwise the chosen one in each row."""
    # A derivative rule sees only its arguments, so what the branches close over must be among them.
    calls, results = zip(*map(without_closure, calls), strict=True)
    _check_alike(results)

    def every_branch(calls: Branches, *choice: Any) -> PyTree:
        chosen, visible = _choose(*lax.stop_gradient(choice)), _visible(*choice)
        results = [
            _run_hard(call, chosen == n, visible[n], options.forward_mode)
            for n, call in enumerate(calls)
        ]
        return _batched_like(_stacked(results), (calls, choice))

    def one_branch(calls: Branches, *choice: Any) -> PyTree:
        def run(call: Callable[[], PyTree]) -> PyTree:
            return _batched_like(call(), calls)

        chosen = _choose(*choice)
        if isinstance(chosen, jax.core.Tracer):
            result = lax.switch(chosen, [functools.partial(run, call) for call in calls])
        else:
            result = calls[int(chosen)]()  # `lax.switch` would compile anew at each call.
        rows = jax.tree.map(lambda leaf: lax.broadcast(leaf, (len(calls),)), result)
        return _batched_like(rows, choice)

    rule = rules.register(every_branch, value=one_branch, forward_mode=options.forward_mode)
    return rule(*jax.tree.map(_own_copy, (calls, logits, options)))


@compiled(lambda *_: PartitionSpec(), records=True)
def _choose(logits: Array, options: Options) -> Array:
    with recording.switched(False):  # The `gather` that follows draws this sample again.
        return Choice.make(options.logits(logits), options).outcome.chosen.squeeze()


def _batched_like(tree: PyTree, args: Any) -> PyTree:
    return jax.tree.map(lambda x: rules.batched_like(x, args), tree)
