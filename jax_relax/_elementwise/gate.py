"""A yes-or-no choice for each entry."""

from jax import Array
from jax.typing import ArrayLike

from jax_relax._core.arguments.checks import check_real, result_dtype
from jax_relax._core.runtime.compiled import compiled
from jax_relax._core.temperature import Temperature
from jax_relax._elementwise.decision import decide
from jax_relax._methods.protocol import Method
from jax_relax._selection.options import Options, logits_spec


def gate(
    logits: ArrayLike,
    *,
    method: str | Method = "softmax",
    temperature: Temperature = 1.0,
    where: ArrayLike | None = None,
    hard: bool = True,
    key: Array | None = None,
    forward_mode: bool = False,
) -> Array:
    """`logits > 0` as 0 or 1, or a draw from `sigmoid(logits)`, with a gradient.

    Each entry is its own choice: `one_hot(stack([zeros, logits], -1), ...)[..., 1]`. With
    `z = logits / temperature`, the relaxation is `sigmoid(z)` for `"softmax"` and
    `clip((1 + z) / 2, 0, 1)` for `"sparsemax"`. The sampling methods give binary latents.

    Softmax, sparsemax and entmax-1.5, with or without `Gumbel`, run in closed form with at most one
    random number for each entry, as do `"categorical"` and `"reinmax"`. The other methods cost what
    a two-class `one_hot` does.

    For normal logits around 0, `temperature="auto"` is their standard deviation. It leaves out
    infinities and padding such as -1e9. The gradient holds it fixed if the result is hard or has
    only one entry.

    Bengio, Léonard and Courville (2013),
    [Estimating or Propagating Gradients Through Stochastic Neurons](https://arxiv.org/abs/1308.3432).

    Args:
        logits: Log-odds of any shape; not probabilities.
        method: As in `one_hot`.
        temperature: As in `one_hot`, but it may differ from entry to entry. `"auto"` fits one to
            the whole array: 1.25 times the mean size of the unmasked logits.
        where: A boolean or 0/1 integer mask that broadcasts to the logits. A masked entry is 0.
        hard: If False, return the relaxation.
        key: As in `one_hot`.
        forward_mode: As in `one_hot`.

    Returns:
        The shape and dtype of `logits`; float32 for integers. An unmasked NaN gives NaN.

    Examples:
        >>> import jax, jax.numpy as jnp, jax_relax as rx
        >>> print(rx.gate(jnp.array([-1.0, 0.0, 2.0])))
        [0. 0. 1.]
        >>> print(jax.grad(rx.gate)(0.0))
        0.25
    """
    logits = check_real("logits", logits)
    options = Options.per_entry(logits.shape, method, temperature, where, hard, key, forward_mode)
    return _gate(logits, options)


@compiled(logits_spec, records=True)
def _gate(logits: Array, options: Options) -> Array:
    return decide(logits, options).astype(result_dtype(logits))
