"""The router for mixtures of experts as an NNX module."""

import dataclasses

import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jax_relax._core.arguments.checks import check_count
from jax_relax._core.temperature import Temperature
from jax_relax._layers.relaxed import Schedule
from jax_relax._layers.router import Router, default_kernel_init
from jax_relax._layers.routing import RouterOutput
from jax_relax.nnx._module import KeySource, Metadata, RelaxedModule, params_key


@dataclasses.dataclass(eq=False, repr=False)
class _InFeatures:
    """A base of its own puts this argument first, where `nnx.Linear` has it."""

    in_features: int


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class TopKRouter(Router, RelaxedModule, _InFeatures):
    """Sends each token to `k` experts, by the logits `inputs @ kernel`.

    The load-balancing loss is `num_experts * sum(f * p)`, where `f` is each expert's share of the
    assignments and `p` its mean of `softmax(logits)`, both over the unmasked tokens. A method that
    draws samples picks the experts without replacement.

    With a `capacity_factor`, the result's `dispatch` and `combine` move the tokens to their experts
    and back. The loss counts the assignments before any is dropped.

    A dropped slot has a gate of 0, and the token's other gates are not renormalised. With no
    `eval_capacity_factor`, no token's result in evaluation depends on the others in its call, and
    the experts run on `num_experts * tokens` places.

    `temperature="auto"` is fitted to each token's logits for all the experts that it may choose.
    The gates then follow the ratios of the gaps between those logits. Between only two experts they
    follow just their order, and the gradient holds the temperature fixed, so that the router still
    learns.

    In the loss, `num_experts` counts only the experts that some token may choose. A token with
    fewer than `k` experts has indices of -1 and gates of 0 in its last slots, and one with none is
    padding. A token with a logit of NaN, or of `-inf` after an overflow, has NaN gates and takes no
    place. An additive mask is an error; if it is traced, the loss and the tokens with a negative
    entry are NaN.

    Shazeer et al. (2017), [Outrageously Large Neural Networks](https://arxiv.org/abs/1701.06538);
    Fedus, Zoph and Shazeer (2021), [Switch Transformers](https://arxiv.org/abs/2101.03961);
    Zoph et al. (2022), [ST-MoE](https://arxiv.org/abs/2202.08906), for the z-loss.

    It takes the arguments of `OneHot` except `axis`, and:

    Args:
        in_features: The width of a token.
        num_experts: How many experts there are.
        k: How many of them each token goes to.
        gate: `"top_k"` applies the method's noise-free map to the chosen logits alone, so the
            gates sum to 1. At `k=1` that is the constant 1, and it is given the gradient of
            `one_hot`. `"k_hot"` is `k_hot(logits, k, ...)`: when hard, every gate is 1.
            `"probability"` applies the map to all the logits and does not renormalise, as the
            Switch Transformer does.
        capacity_factor: In training, each expert takes at most `ceil(capacity_factor * k * tokens
            / num_experts)` tokens of a call, where `tokens` counts padding too. First choices go
            before second ones, and earlier tokens before later ones. It needs `hard=True`.
        eval_capacity_factor: The same for a deterministic call, as after `eval()`. None drops no
            token: each expert then has a place for every one.
        return_stats: Also return `logits` and `z_loss`.
        dtype: The inputs and the kernel are cast to it. By default neither is, and the gates have
            the dtype of the inputs.
        precision: Of `inputs @ kernel`, which is in full by default.
        kernel_init: The initialiser of the parameter `kernel`, `[in_features, num_experts]`.
        kernel_metadata: For the variable `kernel`, as in `nnx.Linear`.
        param_dtype: The dtype of `kernel`. The logits are float32 at least.
        rngs: Initialises the kernel, and supplies the stream for any noise.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from jax_relax.nnx import TopKRouter
        >>> router = TopKRouter(in_features=3, num_experts=3, k=2, rngs=nnx.Rngs(0))
        >>> router.kernel[...] = jnp.eye(3)
        >>> output = router(jnp.array([1.0, 0.0, 1.0]))
        >>> print(output.indices, output.gates)
        [0 2] [0.5 0.5]
    """

    kernel_init: dataclasses.InitVar[nnx.Initializer] = default_kernel_init
    kernel_metadata: dataclasses.InitVar[Metadata | None] = None
    param_dtype: DTypeLike = jnp.float32
    rngs: nnx.Rngs = dataclasses.field()  # Required here, unlike in the base.

    def __post_init__(self, kernel_init: nnx.Initializer, kernel_metadata: Metadata | None) -> None:
        key = params_key(self.rngs)
        super().__post_init__()
        shape = (check_count("in_features", self.in_features), self.num_experts)
        self.kernel = nnx.Param(
            kernel_init(key, shape, self.param_dtype), **(kernel_metadata or {})
        )

    def __call__(
        self,
        inputs: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        expert_mask: ArrayLike | None = None,
        temperature: Temperature | Schedule | None = None,
        step: ArrayLike | None = None,
        deterministic: bool | None = None,
        rngs: KeySource | None = None,
    ) -> RouterOutput:
        """Routes `inputs` `[*tokens, in_features]`.

        `mask` `[*tokens]` is False for padding, which may hold NaN, goes to no expert and does not
        count in the loss. `expert_mask`, `[num_experts]` or `[*tokens, num_experts]`, is False for
        an expert that may not be chosen. Other keywords as in `OneHot`.
        """
        options = self._options(temperature, step, deterministic, rngs)
        return self._route(inputs, mask, expert_mask, self.kernel[...], options, deterministic)
