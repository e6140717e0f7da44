"""The router for mixtures of experts as a Linen module."""

import jax.numpy as jnp
from flax import linen as nn
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_relax._core.temperature import Temperature
from jax_relax._layers.relaxed import Schedule
from jax_relax._layers.router import Router, default_kernel_init
from jax_relax._layers.routing import RouterOutput
from jax_relax.linen._module import RelaxedModule


class TopKRouter(Router, RelaxedModule, kw_only=True):
    """Sends each token to `k` experts, by the logits `inputs @ kernel`.

    The gates, the load-balancing loss and the arguments are those of `jax_relax.nnx.TopKRouter`,
    without `rngs`. As in `nn.Dense`, `in_features` is read from the inputs. A call evaluates,
    and so uses `eval_capacity_factor`, if it or the module has `deterministic=True`.

    Shazeer et al. (2017), [Outrageously Large Neural Networks](https://arxiv.org/abs/1701.06538);
    Fedus, Zoph and Shazeer (2021), [Switch Transformers](https://arxiv.org/abs/2101.03961).

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_relax.linen import TopKRouter
        >>> router = TopKRouter(num_experts=3, k=2)
        >>> output = router.apply({"params": {"kernel": jnp.eye(3)}}, jnp.array([1.0, 0.0, 1.0]))
        >>> print(output.indices, output.gates)
        [0 2] [0.5 0.5]
    """

    kernel_init: nn.initializers.Initializer = default_kernel_init
    param_dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(
        self,
        inputs: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        expert_mask: ArrayLike | None = None,
        temperature: Temperature | Schedule | None = None,
        step: ArrayLike | None = None,
        deterministic: bool | None = None,
        rng: Array | None = None,
    ) -> RouterOutput:
        """Routes `inputs` `[*tokens, in_features]`, but for those where `mask` is False.

        `expert_mask` is as in `jax_relax.nnx.TopKRouter`, and other keywords as in `OneHot`.
        """
        # A scalar gets a kernel of width 1, so that the check of the inputs can refuse it.
        shape = ((jnp.shape(inputs) or (1,))[-1], self.num_experts)
        kernel = self.param("kernel", self.kernel_init, shape, self.param_dtype)
        options = self._options(temperature, step, deterministic, rng)
        return self._route(inputs, mask, expert_mask, kernel, options, deterministic)
