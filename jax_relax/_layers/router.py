"""Top-k routing for mixtures of experts."""

import dataclasses
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jax_relax._core.arguments.checks import broadcasts_to, check_count, check_flag, check_flags
from jax_relax._core.arithmetic.products import Products, check_precision
from jax_relax._core.derivatives import recording
from jax_relax._core.logits import nan_where
from jax_relax._core.runtime.compiled import compiled
from jax_relax._layers.annealing import held_at_zero
from jax_relax._layers.capacity import assign_positions, capacity_for, check_capacity_factor
from jax_relax._layers.relaxed import CallOptions, Relaxed, noise_free
from jax_relax._layers.routing import RouterOutput
from jax_relax._layers.tokens import Tokens, cast, check_dtype, nan_if_additive, serial_numbers
from jax_relax._selection.one_hot import one_hot
from jax_relax._selection.options import Options
from jax_relax._selection.simplex import softmax
from jax_relax._selection.top_k import gather_top_k, k_hot

default_kernel_init = jax.nn.initializers.lecun_normal()


@dataclasses.dataclass(eq=False, repr=False)
class Router(Relaxed):
    """`TopKRouter`, less the storage of its kernel."""

    num_experts: int
    k: int
    _: dataclasses.KW_ONLY
    gate: Literal["top_k", "k_hot", "probability"] = "top_k"
    capacity_factor: float | None = None
    eval_capacity_factor: float | None = None
    return_stats: bool = False
    dtype: DTypeLike | None = None
    precision: lax.PrecisionLike = None

    def _check(self) -> None:
        super()._check()
        if check_count("k", self.k) > check_count("num_experts", self.num_experts):
            raise ValueError(
                f"k={self.k} exceeds num_experts={self.num_experts}. Pass k of at most "
                f"{self.num_experts}."
            )
        if self.gate not in tuple(_GATES):
            raise ValueError(f"gate must be 'top_k', 'k_hot' or 'probability', got {self.gate!r}.")
        if self.gate != "k_hot" and not self.hard:
            raise ValueError(
                f"gate={self.gate!r} always picks exactly k experts, so hard=False has no meaning "
                "for it. Pass gate='k_hot' for a soft choice."
            )
        for name in "capacity_factor", "eval_capacity_factor":
            if (factor := getattr(self, name)) is not None:
                check_capacity_factor(name, factor)
                if not self.hard:
                    raise ValueError(
                        f"hard=False shares each token among all the experts, but {name} gives it "
                        f"places in only k of them. Pass hard=True, or {name}=None and mix every "
                        "expert's output by `weights`."
                    )
        check_flag("return_stats", self.return_stats)
        check_dtype(self.dtype)
        check_precision(self.precision)

    def _route(
        self,
        inputs: ArrayLike,
        mask: ArrayLike | None,
        expert_mask: ArrayLike | None,
        kernel: Array,
        options: CallOptions,
        deterministic: bool | None,
    ) -> RouterOutput:
        tokens, available = Tokens.check(inputs, mask, len(kernel), self.dtype), None
        if expert_mask is not None:
            tokens, available = _with_expert_mask(tokens, expert_mask, self.num_experts)
        logits = self._logits(tokens, cast(kernel, self.dtype), available)
        keep = tokens.keep if available is None else tokens.keep & available
        # Renormalised, a single gate is the constant 1 and would leave the router untrained. The
        # k-hot gate has the same value, and a gradient.
        gate = _k_hot_gate if self.gate == "top_k" and self.k == 1 else _GATES[self.gate]
        scores = jnp.asarray(held_at_zero(logits, options["temperature"], tokens.vectors.dtype))
        indices, weights = gate(scores, self.k, keep, options)

        slots = jax.nn.one_hot(indices, self.num_experts, dtype=bool)
        offered = weights[..., None, :]
        gates = jnp.where(slots | jnp.isnan(offered), offered, 0).sum(axis=-1)
        output = RouterOutput(
            indices=indices,
            gates=gates.astype(tokens.vectors.dtype),
            weights=weights.astype(tokens.vectors.dtype),
            loss=_balancing_loss(tokens, logits, slots, available, options["forward_mode"]),
        )
        if self.return_stats:
            z_loss = tokens.mean(jnp.square(jax.nn.logsumexp(logits, axis=-1, keepdims=True)))
            output = dataclasses.replace(output, logits=logits, z_loss=z_loss[0])
        capacity = self._capacity(math.prod(indices.shape[:-1]), deterministic)
        return output if capacity is None else _within_capacity(output, slots, capacity)

    def _capacity(self, num_tokens: int, deterministic: bool | None) -> int | None:
        """The number of places in each expert, or None if the call hands out none."""
        if self.capacity_factor is None and self.eval_capacity_factor is None:
            return None
        is_evaluating = check_flag("deterministic", self._is_evaluating(deterministic))
        factor = self.eval_capacity_factor if is_evaluating else self.capacity_factor
        if factor is not None:
            return capacity_for(factor, self.k * num_tokens, self.num_experts)
        # No token chooses an expert twice, so a place for each token is room for all.
        return num_tokens if is_evaluating else None

    def _is_evaluating(self: Any, deterministic: bool | None) -> bool | None:
        """Unlike `_is_deterministic`, it lets a Linen call leave the mode out, and so train."""
        return self.deterministic if deterministic is None else deterministic

    def _logits(self, tokens: Tokens, kernel: Array, available: Array | None) -> Array:
        products = Products.of(self.precision, tokens.vectors.dtype, kernel.dtype)
        logits = products.scores(tokens.vectors, kernel)
        if available is not None:
            logits = jnp.where(available, logits, 0)
        # A token that overflows can leave fewer than k experts above -inf, as if they were masked.
        logits += nan_where((logits == -jnp.inf).any(axis=-1, keepdims=True), logits.dtype)
        if available is not None:
            logits = jnp.where(available | ~tokens.keep, logits, -jnp.inf)
        return logits


def _with_expert_mask(
    tokens: Tokens, expert_mask: ArrayLike, num_experts: int
) -> tuple[Tokens, Array]:
    """The tokens, of which those with no expert become padding, and the experts of each."""
    mask = check_flags("expert_mask", expert_mask, "pass expert_mask=(mask == 0)")
    shape = (*tokens.vectors.shape[:-1], num_experts)
    if mask.ndim not in (1, len(shape)) or not broadcasts_to(mask.shape, shape):
        raise ValueError(
            f"expert_mask of shape {mask.shape} does not fit logits of shape {shape}. Pass one "
            "flag per expert, or give it the logits' rank, as in expert_mask[:, None, :]."
        )
    mask = lax.broadcast_to_rank(mask, len(shape))
    tokens = Tokens(nan_if_additive(tokens.vectors, mask), tokens.keep)
    available = mask.astype(bool)
    return tokens.only(tokens.keep & available.any(axis=-1, keepdims=True)), available


def _balancing_loss(
    tokens: Tokens, logits: Array, slots: Array, available: Array | None, forward_mode: bool
) -> Array:
    load = tokens.mean(slots.mean(axis=-2, dtype=logits.dtype))
    preference = tokens.mean(softmax(logits, forward_mode=forward_mode))
    if available is None:
        return logits.shape[-1] * jnp.sum(load * preference)
    # An even load still gives 1: count only the experts in play, and the slots that were filled.
    in_play = jnp.broadcast_to(tokens.keep & available, logits.shape)
    num_experts = in_play.any(axis=range(logits.ndim - 1)).sum(dtype=logits.dtype)
    filled = load.sum()
    return num_experts * jnp.sum(load * preference) / jnp.where(filled > 0, filled, 1)


def _within_capacity(output: RouterOutput, slots: Array, capacity: int) -> RouterOutput:
    """Drops the slots that find their expert full. The other gates stay as they are."""
    indices, num_experts, dtype = output.indices, slots.shape[-1], output.loss.dtype
    positions = assign_positions(indices, num_experts=num_experts, capacity=capacity)
    is_chosen = indices >= 0
    is_dropped = is_chosen & (positions < 0)
    return dataclasses.replace(
        output,
        indices=jnp.where(is_dropped, -1, indices),
        gates=jnp.where(is_dropped, 0, output.gates),
        weights=jnp.where((slots & is_dropped[..., None]).any(axis=-2), 0, output.weights),
        positions=positions,
        dropped=is_dropped.sum(dtype=dtype) / jnp.maximum(is_chosen.sum(dtype=dtype), 1),
        capacity=capacity,
    )


def _renormalised_gate(
    logits: Array, k: int, keep: Array, options: CallOptions
) -> tuple[Array, Array]:
    """Chooses `k` experts, then shares a weight of 1 among them with the noise-free map."""
    indices = _choose(logits, k, keep, options)
    if isinstance(options["temperature"], str):
        # Fitted to two chosen experts alone, it would give every token the same gates.
        checked = Options.check(logits.shape, -1, where=keep, **_soft(options))
        options = {**options, "temperature": _fitted_temperature(logits, checked)}
    return indices, _soft_weights(logits, _gated_experts(indices, logits, keep), options)


def _probability_gate(
    logits: Array, k: int, keep: Array, options: CallOptions
) -> tuple[Array, Array]:
    """Chooses `k` experts, which keep their weights from the noise-free map over all experts."""
    indices = _choose(logits, k, keep, options)
    weights = _soft_weights(logits, keep, options)
    return indices, jnp.where(_gated_experts(indices, logits, keep), weights, 0)


def _k_hot_gate(logits: Array, k: int, keep: Array, options: CallOptions) -> tuple[Array, Array]:
    """`k_hot`, and the experts that its hard form marks."""
    if options["hard"] and options["key"] is not None:
        logits = recording.hard_step(logits, is_sample=True)  # It is drawn twice below.
    weights = k_hot(logits, k, where=keep, **options)
    # Ranking only the marked experts keeps the two in step when noisy logits nearly tie.
    return _choose(logits, k, weights > 0 if options["hard"] else keep, options), weights


_GATES = {"top_k": _renormalised_gate, "k_hot": _k_hot_gate, "probability": _probability_gate}


def _choose(logits: Array, k: int, where: Array, options: CallOptions) -> Array:
    serials = serial_numbers(logits.shape[-1])
    hard: CallOptions = {**options, "hard": True}
    logits = logits if recording.is_on() else lax.stop_gradient(logits)
    chosen = gather_top_k(serials, logits, k, batch_dims=0, where=where, **hard)
    return chosen - 1


def _gated_experts(indices: Array, logits: Array, keep: Array) -> Array:
    chosen = jax.nn.one_hot(indices, logits.shape[-1], dtype=bool).any(axis=-2)
    # A NaN token has no experts. Masking them all would hide it behind gates of zero.
    return chosen | (keep & (indices[..., :1] < 0))


def _soft_weights(logits: Array, where: Array, options: CallOptions) -> Array:
    return one_hot(logits, where=where, **_soft(options))


def _soft(options: CallOptions) -> CallOptions:
    return {**options, "method": noise_free(options["method"]), "hard": False}


@compiled(lambda logits, options: options.row_spec(logits, keepdims=True))
def _fitted_temperature(logits: Array, options: Options) -> Array:
    return options.logits(logits).temperature
