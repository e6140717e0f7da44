"""The best `k` of `N` items, as one choice among all subsets."""

import functools

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_relax._core.arguments.checks import check_count
from jax_relax._core.runtime.compiled import compiled
from jax_relax._core.temperature import Temperature
from jax_relax._methods.protocol import Method
from jax_relax._selection.options import Options
from jax_relax._structures import instances
from jax_relax._structures.best import Best
from jax_relax._structures.choose import Structure, choose
from jax_relax._structures.sweep import scan


def subset(
    logits: ArrayLike,
    k: int,
    *,
    method: str | Method = "softmax",
    temperature: Temperature = 1.0,
    where: ArrayLike | None = None,
    hard: bool = True,
    key: Array | None = None,
    forward_mode: bool = False,
) -> Structure:
    """Exactly `k` items, with the gradient of each one's probability of being among them.

    A subset scores the sum of its logits. Unlike those of `k_hot`, the soft weights are the
    marginals of a distribution, which `"categorical"` samples exactly. It takes `N * k`
    operations, in `N` steps.

    Ahmed, Zeng, Niepert and Van den Broeck (2023),
    [SIMPLE: A Gradient Estimator for k-Subset Sampling](https://arxiv.org/abs/2210.01941).

    Args:
        logits: Float scores `[..., N]`.
        k: How many items to select, from 1 to `N`. Static.
        method: As in `viterbi`.
        temperature: As in `one_hot`.
        where: Broadcasts to the logits. False forbids an item.
        hard: If False, return the marginals and the smooth maximum of the scores.
        key: For `"categorical"`.
        forward_mode: As in `one_hot`.

    Returns:
        A `Structure` whose `choice` is `[..., N]` and sums to `k`, and whose `score` is `[...]`.
        With fewer than `k` items allowed, they are zeros and `-inf`.

    Examples:
        >>> import jax.numpy as jnp, jax_relax as rx
        >>> logits = jnp.log(jnp.array([3.0, 2.0, 0.4]))
        >>> print(rx.subset(logits, 2).choice)
        [1. 1. 0.]
        >>> with jnp.printoptions(precision=2):
        ...     print(rx.subset(logits, 2, hard=False).choice)
        [0.9  0.85 0.25]
    """
    logits = instances.check_scores("logits", logits, "N")
    instances.check_method("subset", method)
    options = Options.check(logits.shape, -1, method, temperature, where, hard, key, forward_mode)
    return _subset(logits, options, k=check_count("k", k, limit=logits.shape[-1]))


def _program(best: Best, logits: Array, k: int) -> Array:
    # Each item's two options are measured from the better one, given the k-th largest logit as
    # the price of a place. The best subset then totals exactly 0, whatever the logits' sizes.
    fixed = lax.stop_gradient(logits)
    largest = lax.top_k(fixed, k)[0]
    price = jnp.where(largest[-1] == -jnp.inf, 0, largest[-1])
    better = jnp.maximum(fixed, price)
    options = price - better, logits - better

    def step(best: Best, by_count: Array, option: tuple[Array, Array]) -> tuple[Array, Array]:
        leave, take = option
        one_fewer = jnp.pad(by_count[:-1], (1, 0), constant_values=-jnp.inf)
        by_count = best.of(by_count + leave, one_fewer + take)
        # A smooth total grows with the length, and would round the differences away.
        offset = lax.stop_gradient(by_count).max()
        return by_count - offset, offset

    nothing_taken = jnp.full(k + 1, -jnp.inf, logits.dtype).at[0].set(0)
    by_count, offsets = scan(best, step, nothing_taken, options)
    return by_count[k] + (offsets.sum() + largest.sum())


@compiled(instances.structure_spec, static=("k",), records=True)
def _subset(logits: Array, options: Options, *, k: int) -> Structure:
    def one(options: Options, logits: Array) -> Structure:
        logits = instances.widened(logits, logits.dtype, options.where)
        invalid = instances.is_invalid(logits, options)
        return choose(functools.partial(_program, k=k), logits, options, invalid, terms=k)

    return instances.rounded(instances.each_instance(one, options, logits), logits.dtype)
