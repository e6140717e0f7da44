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
from jax_relax._core.checks import check_scores, is_inexact
from jax_relax._core.compiled import compiled
from jax_relax._core.jax_internals import without_closure
from jax_relax._methods.protocol import Method
from jax_relax._selection.choice import Choice, Outcome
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
    all of them run.

    Liu, Simonyan and Yang (2019), [DARTS](https://arxiv.org/abs/1806.09055), choose a network's
    operations this way.

    Args:
        logits: Float scores `[N]`. For a batch of choices, use `vmap`.
        branches: `N` functions whose results have the same structure, shapes and dtypes. They may
            close over traced values.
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
    if not options.hard:
        return _run_all(logits, calls, options)
    # A derivative rule sees only its arguments, so what the branches close over must be among them.
    explicit, results = zip(*map(without_closure, calls), strict=True)
    _check_alike(results)
    rule = rules.register(
        _batched_like_args(_run_all),
        value=_batched_like_args(_run_one),
        forward_mode=options.forward_mode,
    )
    # In jax 0.10 to 0.12, a `custom_vjp` under `checkpoint` fails on a vmapped NumPy array.
    return rule(*jax.device_put((logits, explicit, options)))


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


def _run(branch: Callable[..., PyTree], operands: tuple[Any, ...]) -> PyTree:
    return check_values(branch(*operands))


def _run_all(logits: Array, calls: Branches, options: Options) -> PyTree:
    results = [call() for call in calls]
    _check_alike(results)
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *results)
    return gather_checked(stacked, logits, options, batch_dims=0)


def _run_one(logits: Array, calls: Branches, options: Options) -> PyTree:
    outcome = _choose(logits, options)
    if isinstance(outcome.chosen, jax.core.Tracer):
        # Under shard_map, every branch's result must vary over the same devices.
        alike = [functools.partial(_like, calls, call) for call in calls]
        result = lax.switch(outcome.chosen, alike)
    else:
        result = calls[int(outcome.chosen)]()  # `lax.switch` would compile anew at each call.

    def settle(leaf: Array) -> Array:
        if is_inexact(leaf):
            return outcome.settle(leaf)
        return jnp.where(outcome.exhausted | outcome.invalid, jnp.zeros_like(leaf), leaf)

    return jax.tree.map(settle, result)


@compiled(lambda *_: PartitionSpec())
def _choose(logits: Array, options: Options) -> Outcome:
    return jax.tree.map(jnp.squeeze, Choice.make(options.logits(logits), options).outcome)


def _like(args: Any, call: Callable[[], PyTree]) -> PyTree:
    return jax.tree.map(lambda x: rules.batched_like(x, args), call())


def _batched_like_args(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    return lambda *args: _like(args, lambda: function(*args))
