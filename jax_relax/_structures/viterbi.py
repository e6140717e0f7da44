"""The best sequence of states in a chain."""

import functools

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_relax._core.arguments.checks import broadcasts_to
from jax_relax._core.runtime.compiled import compiled
from jax_relax._core.temperature import Temperature
from jax_relax._methods.protocol import Method
from jax_relax._selection.options import Options
from jax_relax._structures import instances
from jax_relax._structures.best import Best
from jax_relax._structures.choose import Structure, choose
from jax_relax._structures.sweep import sweep
from jax_relax._structures.totals import Totals, best_along


def viterbi(
    emissions: ArrayLike,
    transitions: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    method: str | Method = "softmax",
    temperature: Temperature = 1.0,
    where: ArrayLike | None = None,
    hard: bool = True,
    key: Array | None = None,
    forward_mode: bool = False,
) -> Structure:
    """The best sequence of states, with a gradient; or a linear-chain CRF's marginals.

    States `y` score `sum(emissions[t, y[t]]) + sum(transitions[y[t], y[t + 1]])`. A CRF's loss is
    the soft score less that of the gold sequence. It takes `T * K * K` operations.

    To score the first and last states, add to those steps' emissions.

    A sparse method makes most marginals exactly 0. Its result depends on the order of the maxima,
    so tied structures need not share equally. The methods that are not named below have no meaning
    for a structure, and are refused. `temperature="auto"` fits one temperature to each instance. It
    is the larger of those that `one_hot` would fit to the steps' emissions and to the transitions.

    Lafferty, McCallum and Pereira (2001), Conditional Random Fields; Mensch and Blondel (2018),
    [Differentiable Dynamic Programming](https://arxiv.org/abs/1802.03676).

    Args:
        emissions: Float scores `[..., T, K]`, for each of `K` states at each of `T` steps.
        transitions: `[K, K]`, or broadcastable to `[..., T - 1, K, K]`. Entry `[i, j]` scores
            going from state `i` to `j`, and `-inf` forbids that.
        lengths: Integers `[...]`. Later steps are padding, may hold NaN, and get zeros. A
            sequence of no steps scores 0.
        method: `"softmax"`, `"sparsemax"`, `"entmax15"` or an `Entmax` smooths each maximum of
            the recurrence. `"categorical"` draws an exact sample from `softmax(score)`, with the
            gradient of the marginals.
        temperature: As in `one_hot`. One for each sequence is `[..., 1, 1]`.
        where: Broadcasts to the emissions. False forbids that state at that step.
        hard: If False, return the marginals and the smooth maximum of the scores.
        key: For `"categorical"`.
        forward_mode: As in `one_hot`.

    Returns:
        A `Structure` whose `choice` is `[..., T, K]`, one-hot at each step, and whose `score` is
        `[...]`. If every sequence is forbidden, they are zeros and `-inf`.

    Examples:
        >>> import jax.numpy as jnp, jax_relax as rx
        >>> emissions = jnp.array([[2.0, 0.0], [0.0, 1.0], [2.0, 0.0]])
        >>> choice, score = rx.viterbi(emissions, jnp.eye(2))  # staying earns 1
        >>> print(choice.argmax(-1), score)
        [0 0 0] 6.0
    """
    emissions = instances.check_scores("emissions", emissions, "T", "K")
    transitions = instances.check_scores("transitions", transitions, "K", "K")
    instances.check_method("viterbi", method)
    options = Options.check(
        emissions.shape, (-2, -1), method, temperature, where, hard, key, forward_mode
    )
    *batch, steps, states = emissions.shape
    full = (*batch, steps - 1, states, states)
    if transitions.shape[-2:] != full[-2:] or not broadcasts_to(transitions.shape, full):
        raise ValueError(
            f"For emissions of shape {emissions.shape}, transitions must have shape {full[-2:]} or "
            f"broadcast to {full}, got {transitions.shape}. For one matrix per sequence, pass "
            "transitions[..., None, :, :]."
        )
    if lengths is not None:
        lengths = instances.check_lengths("lengths", lengths, tuple(batch), steps)
    return _viterbi(emissions, options, transitions, lengths)


def _program(best: Best, scores: tuple[Array, Array], length: Array | None) -> Array:
    emissions, transitions = scores

    def step(best: Best, totals: Totals, given: tuple[Array, Array | None]) -> Totals:
        emitted, moves = given
        moved = totals.map(lambda x: x[:, None]).plus(transitions if moves is None else moves)
        return best_along(best, moved, axis=0).plus(emitted)

    inputs = emissions[1:], transitions if transitions.ndim == 3 else None
    count = None if length is None else length - 1
    totals = sweep(best.at(0), step, Totals.of(emissions[0]), inputs, count)
    total = best_along(best.at(1), totals).value
    return total if length is None else jnp.where(length == 0, 0, total)


def _by_step(scores: tuple[Array, Array]) -> list[Array]:
    """Every sequence uses one entry of each of these rows."""
    emissions, transitions = scores
    return [emissions, transitions.reshape(-1, emissions.shape[-1] ** 2)]


@compiled(instances.structure_spec, records=True)
def _viterbi(
    emissions: Array, options: Options, transitions: Array, lengths: Array | None
) -> Structure:
    *batch, steps, states = emissions.shape
    dtype = instances.common_dtype(emissions, transitions)

    def one(options: Options, emissions: Array, moves: Array, length: Array | None) -> Structure:
        emissions, invalid = instances.widened(emissions, dtype, options.where), jnp.bool_(False)
        moves = moves[0] if is_shared else moves
        if length is not None:
            is_real = jnp.arange(steps, dtype=jnp.int32) < length
            emissions = jnp.where(is_real[:, None], emissions, -jnp.inf)
            moves = moves if is_shared else jnp.where(is_real[1:, None, None], moves, -jnp.inf)
            invalid = instances.is_out_of_range(length, steps)
        invalid |= instances.is_invalid((emissions, moves), options)
        program = functools.partial(_program, length=length)
        found = choose(program, (emissions, moves), options, invalid, _by_step, terms=2 * steps)
        return Structure(found.choice[0], found.score)

    # One matrix for all steps stays one. Its gradient is summed in the working dtype.
    is_shared = transitions.ndim == 2 or (transitions.shape[-3] == 1 and steps != 2)
    shape = (*batch, 1 if is_shared else steps - 1, states, states)
    transitions = jnp.broadcast_to(instances.widened(transitions, dtype), shape)
    lengths = instances.per_instance(lengths, options)
    found = instances.each_instance(one, options, emissions, transitions, lengths)
    return instances.rounded(found, dtype)
