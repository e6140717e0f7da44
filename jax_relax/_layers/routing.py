"""What the router returns."""

import dataclasses

import jax
from jax import Array
from jax.typing import ArrayLike

from jax_relax._core.arguments.checks import check_real
from jax_relax._layers.capacity import from_experts, to_experts


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class RouterOutput:
    """What `TopKRouter` returns for inputs `[*tokens, in_features]`. A pytree.

    `positions`, `dropped` and `capacity` are None without a capacity factor, and `logits` and
    `z_loss` without `return_stats`.

    Attributes:
        indices: `[*tokens, k]`, int32: the chosen experts, best or first drawn first. It is -1 for
            a token that is masked or has a logit of NaN or `-inf`, and for a slot that was dropped
            or that `expert_mask` left no expert for.
        gates: `[*tokens, k]`, by default in the dtype of the inputs: `weights` at `indices`. Zero
            where masked or dropped.
        weights: `[*tokens, num_experts]`: the gate of every expert, for a model that runs them all.
        loss: The load-balancing loss, a scalar of float32 at least. An even load gives 1.
        positions: `[*tokens, k]`, int32: each slot's place in its expert, or -1 if it has none.
        dropped: The share of the chosen slots that found their expert full, a scalar.
        capacity: The number of places in each expert. A Python int, and not a leaf.
        logits: `[*tokens, num_experts]`, float32 at least, before noise and temperature. Zero for
            a masked token, and otherwise `-inf` for a masked expert.
        z_loss: The mean of `logsumexp(logits) ** 2` over the unmasked tokens, a scalar.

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
    positions: Array | None = None
    dropped: Array | None = None
    capacity: int | None = dataclasses.field(default=None, metadata={"static": True})
    logits: Array | None = None
    z_loss: Array | None = None

    def dispatch(self, inputs: ArrayLike) -> Array:
        """Copies each token to its places: `result[indices[t, j], positions[t, j]] = inputs[t]`.

        Args:
            inputs: `[*tokens, *features]`. They need not be the router's own inputs.

        Returns:
            `[num_experts, capacity, *features]`, in the dtype of `inputs`. Free places are zero.

        Examples:
            >>> import flax.nnx, jax.numpy as jnp, jax_relax.nnx
            >>> router = jax_relax.nnx.TopKRouter(1, 2, 1, capacity_factor=1, rngs=flax.nnx.Rngs(0))
            >>> router.kernel[...] = jnp.array([[1.0, -1.0]])
            >>> tokens = jnp.array([[1.0], [2.0], [3.0], [-4.0]])
            >>> routing = router(tokens)
            >>> print(routing.dispatch(tokens[:, 0]).tolist(), routing.dropped)
            [[1.0, 2.0], [-4.0, 0.0]] 0.25
        """
        num_experts, capacity = self._places("dispatch")
        inputs, tokens = check_real("inputs", inputs), self.indices.shape[:-1]
        if inputs.shape[: len(tokens)] != tokens:
            raise ValueError(
                f"inputs must start with the axes of the routed tokens, {tokens}; got shape "
                f"{inputs.shape}."
            )
        return to_experts(
            inputs, self.indices, self.positions, num_experts=num_experts, capacity=capacity
        )

    def combine(self, outputs: ArrayLike) -> Array:
        """For each token, `sum(gates * outputs[indices, positions])` over its slots.

        Args:
            outputs: `[num_experts, capacity, *features]`. Free places are not read.

        Returns:
            `[*tokens, *features]`, in the dtype of `outputs`. A token with no place gets zeros.

        Examples:
            >>> import flax.nnx, jax.numpy as jnp, jax_relax.nnx
            >>> router = jax_relax.nnx.TopKRouter(1, 2, 1, capacity_factor=1, rngs=flax.nnx.Rngs(0))
            >>> router.kernel[...] = jnp.array([[1.0, -1.0]])
            >>> routing = router(jnp.array([[1.0], [2.0], [3.0], [-4.0]]))
            >>> print(routing.combine(jnp.array([[10.0, 20.0], [30.0, 40.0]])))
            [10. 20.  0. 30.]
        """
        places, outputs = self._places("combine"), check_real("outputs", outputs)
        if outputs.shape[:2] != places:
            raise ValueError(
                f"outputs must start with the axes (num_experts, capacity) = {places}, as the "
                f"result of dispatch does; got shape {outputs.shape}."
            )
        return from_experts(outputs, self.indices, self.positions, self.gates)

    def _places(self, caller: str) -> tuple[int, int]:
        if self.capacity is None:
            raise ValueError(
                f"{caller} needs a capacity. Build the router with capacity_factor=1.25, for "
                "instance."
            )
        # Each call numbers its own places, so those of stacked calls would collide.
        if self.loss.ndim:
            raise ValueError(
                f"This RouterOutput stacks {self.loss.shape} calls, as vmap and scan do. Call "
                f"{caller} inside that function, or use jax.vmap(RouterOutput.{caller})."
            )
        return self.weights.shape[-1], self.capacity
