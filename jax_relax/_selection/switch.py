"""The result of the branch that the logits choose."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jax_relax._core import rules
from jax_relax._core.checks import check_scores
from jax_relax._core.compiled import compiled
from jax_relax._core.jax_internals import without_closure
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
    temperature: ArrayLike = 1.0,
    where: ArrayLike | None = None,
    hard: bool = True,
    key: Array | None = None,
    forward_mode: bool = False,
) -> PyTree:
    """`branches[argmax(logits)](*operands)`, with a gradient for the logits too.

    It is `gather(stack([branch(*operands) for branch in branches]), logits, ...)`. A hard call
    that is not differentiated runs one branch; under `vmap` over the logits, as in `lax.switch`,
    all of them run. A derivative runs them all, so as with `jnp.where`, a NaN derivative inside
    any branch spreads to what that branch reads.

    Liu, Simonyan and Yang (2019), [DARTS](https://arxiv.org/abs/1806.09055), choose a network's
    operations this way.

    Args:
        logits: Float scores `[N]`. For a batch of choices, use `vmap`.
        branches: `N` functions whose results have the same structure, shapes and dtypes. They may
            close over traced values. When hard, as in `lax.switch`, they cannot change state.
        *operands: The arguments of every branch.
        method: As in `one_hot`.
        temperature: As in `one_hot`.
        where: `[N]`, as in `one_hot`. With every branch masked, the result is zeros.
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
    calls = [functools.partial(_run, branch, operands) for branch in _check(branches, logits)]
    options = Options.check(logits.shape, -1, method, temperature, where, hard, key, forward_mode)
    results = _lazily_stacked(calls, logits, options) if options.hard else _stacked(calls)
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


def _stacked(calls: Branches) -> PyTree:
    results = [call() for call in calls]
    _check_alike(results)
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *results)


def _lazily_stacked(calls: Branches, logits: Array, options: Options) -> PyTree:
    """Every result under a derivative. Otherwise the chosen one in each row."""
    # A derivative rule sees only its arguments, so what the branches close over must be among them.
    calls, results = zip(*map(without_closure, calls), strict=True)
    _check_alike(results)

    def every_branch(calls: Branches, *choice: Any) -> PyTree:
        return _batched_like(_stacked(calls), (calls, choice))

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


@compiled(lambda *_: PartitionSpec())
def _choose(logits: Array, options: Options) -> Array:
    return Choice.make(options.logits(logits), options).outcome.chosen.squeeze()


def _batched_like(tree: PyTree, args: Any) -> PyTree:
    return jax.tree.map(lambda x: rules.batched_like(x, args), tree)
