"""Top-k routing for mixtures of experts."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_relax._core.checks import check_count
from jax_relax._core.logits import nan_where
from jax_relax._core.products import Products
from jax_relax._layers.relaxed import CallOptions, Relaxed, noise_free
from jax_relax._layers.tokens import Tokens, serial_numbers
from jax_relax._selection.one_hot import one_hot
from jax_relax._selection.simplex import softmax
from jax_relax._selection.top_k import gather_top_k, k_hot

default_kernel_init = jax.nn.initializers.lecun_normal()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class RouterOutput:
    """What `TopKRouter` returns for inputs `[*tokens, in_features]`. A pytree.

    Attributes:
        indices: `[*tokens, k]`, int32: the chosen experts, best or first drawn first. It is -1 for
            a token that is masked, or has a logit of NaN or `-inf`.
        gates: `[*tokens, k]`, in the dtype of the inputs: `weights` at `indices`. Zero where
            masked.
        weights: `[*tokens, num_experts]`: the gate of every expert, for a model that runs them all.
        loss: The load-balancing loss, a scalar of float32 at least. An even load gives 1.

    Examples:
        >>> import flax.nnx, jax.numpy as jnp, jax_relax.nnx
        >>> output = jax_relax.nnx.TopKRouter(3, 8, 2, rngs=flax.nnx.Rngs(0))(jnp.ones((5, 3)))
        >>> print(output.indices.shape, output.gates.shape, output.weights.shape)
        (5, 2) (5, 2) (5, 8)
    """

    indices: Array
    gates: Array
    weights: Array
    loss: Array


@dataclasses.dataclass(eq=False, repr=False)
class Router(Relaxed):
    """`TopKRouter`, less the storage of its kernel."""

    num_experts: int
    k: int
    _: dataclasses.KW_ONLY
    gate: Literal["top_k", "k_hot"] = "top_k"

    def _check(self) -> None:
        super()._check()
        if check_count("k", self.k) > check_count("num_experts", self.num_experts):
            raise ValueError(
                f"k={self.k} exceeds num_experts={self.num_experts}. Pass k of at most "
                f"{self.num_experts}."
            )
        if self.gate not in ("top_k", "k_hot"):
            raise ValueError(f"gate must be 'top_k' or 'k_hot', got {self.gate!r}.")
        if self.gate == "top_k" and not self.hard:
            raise ValueError(
                "gate='top_k' always picks exactly k experts, so hard=False has no meaning for it. "
                "Pass gate='k_hot' for a soft choice."
            )

    def _route(
        self, inputs: ArrayLike, mask: ArrayLike | None, kernel: Array, options: CallOptions
    ) -> RouterOutput:
        tokens = Tokens.check(inputs, mask, len(kernel))
        logits = Products.of(None, tokens.vectors.dtype, kernel.dtype).scores(
            tokens.vectors, kernel
        )
        # A token that overflows can leave fewer than k experts above -inf, as if they were masked.
        logits += nan_where((logits == -jnp.inf).any(axis=-1, keepdims=True), logits.dtype)
        # Renormalised, a single gate is the constant 1 and would leave the router untrained. The
        # k-hot gate has the same value, and a gradient.
        gate = _k_hot_gate if self.gate == "k_hot" or self.k == 1 else _renormalised_gate
        indices, weights = gate(logits, self.k, tokens.keep, options)

        slots = jax.nn.one_hot(indices, self.num_experts, dtype=bool)
        offered = weights[..., None, :]
        gates = jnp.where(slots | jnp.isnan(offered), offered, 0).sum(axis=-1)
        load = tokens.mean(slots.mean(axis=-2, dtype=logits.dtype))
        preference = tokens.mean(softmax(logits, forward_mode=options["forward_mode"]))
        return RouterOutput(
            indices=indices,
            gates=gates.astype(tokens.vectors.dtype),
            weights=weights.astype(tokens.vectors.dtype),
            loss=self.num_experts * jnp.sum(load * preference),
        )


def _renormalised_gate(
    logits: Array, k: int, keep: Array, options: CallOptions
) -> tuple[Array, Array]:
    """Chooses `k` experts, then spreads a weight of 1 over them with the noise-free map."""
    indices = _choose(logits, k, keep, options)
    chosen = jax.nn.one_hot(indices, logits.shape[-1], dtype=bool).any(axis=-2)
    # A NaN token has no experts. Masking them all would hide it behind gates of zero.
    unrouted = keep & (indices[..., :1] < 0)
    soft: CallOptions = {**options, "method": noise_free(options["method"]), "hard": False}
    return indices, one_hot(logits, where=chosen | unrouted, **soft)


def _k_hot_gate(logits: Array, k: int, keep: Array, options: CallOptions) -> tuple[Array, Array]:
    """`k_hot`, and the experts that its hard form marks."""
    weights = k_hot(logits, k, where=keep, **options)
    # Ranking only the marked experts keeps the two in step when noisy logits nearly tie.
    return _choose(logits, k, weights > 0 if options["hard"] else keep, options), weights


def _choose(logits: Array, k: int, where: Array, options: CallOptions) -> Array:
    serials = serial_numbers(logits.shape[-1])
    hard: CallOptions = {**options, "hard": True}
    chosen = gather_top_k(serials, lax.stop_gradient(logits), k, batch_dims=0, where=where, **hard)
    return chosen - 1
