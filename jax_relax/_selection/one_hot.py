"""The one-hot of the best class."""

from jax import Array
from jax.typing import ArrayLike

from jax_relax._core.arguments.axes import Axis
from jax_relax._core.arguments.checks import check_scores, result_dtype
from jax_relax._core.runtime.compiled import compiled
from jax_relax._core.temperature import Temperature
from jax_relax._methods.protocol import Method
from jax_relax._selection.choice import Choice
from jax_relax._selection.options import Options, logits_spec


def one_hot(
    logits: ArrayLike,
    *,
    axis: Axis = -1,
    method: str | Method = "softmax",
    temperature: Temperature = 1.0,
    where: ArrayLike | None = None,
    hard: bool = True,
    key: Array | None = None,
    forward_mode: bool = False,
) -> Array:
    """A one-hot of the best class, or of a sampled one, that has a gradient.

    With `p = method(logits / temperature)`, the hard result has the exact value
    `h = one_hot(argmax(logits))` and the derivatives of `h + p - stop_gradient(p)`.

    Bengio, Léonard and Courville (2013),
    [Estimating or Propagating Gradients Through Stochastic Neurons](https://arxiv.org/abs/1308.3432).

    Args:
        logits: Float scores of any shape; not probabilities, and not indices.
        axis: The class axis. A tuple makes one choice over several axes.
        method: A `Method`, or one of `"softmax"`, `"sparsemax"`, `"entmax15"`,
            `"gumbel_softmax"`, `"categorical"`, `"reinmax"`, `"gumbel_rao"` and `"perturbed"`.
        temperature: Positive. It shapes the relaxation, never the hard value. It may be traced
            or learned, and an array that broadcasts to the logits with size 1 on the class axis.
            For scores in units of their own, `"auto"` fits one to each row: `1/4 + 1/m` times
            the mean gap from the best class to the `m` others, and at least 1 for a method that
            samples. Only a soft result is differentiated through that fit.
        where: A boolean or 0/1 integer mask that broadcasts to the logits; True keeps. A fully
            masked row gives zeros.
        hard: If False, the value is relaxed too: `p` itself.
        key: A PRNG key, for the methods that draw noise. The others ignore it.
        forward_mode: Allow `jax.jvp` and `jax.jacfwd`, by using `custom_jvp` in place of
            `custom_vjp`.

    Returns:
        An array with the shape and dtype of `logits`. Ties take the lowest index.

    Examples:
        >>> import jax, jax.numpy as jnp, jax_relax as rx
        >>> logits = jnp.array([1.0, 1.0, -jnp.inf])
        >>> print(rx.one_hot(logits))
        [1. 0. 0.]
        >>> print(jax.grad(lambda x: rx.one_hot(x)[0])(logits))
        [ 0.25 -0.25  0.  ]
    """
    logits = check_scores("one_hot", logits, "jax.nn.one_hot")
    options = Options.check(logits.shape, axis, method, temperature, where, hard, key, forward_mode)
    return class_weights(logits, options)


@compiled(logits_spec, records=True)
def class_weights(logits: Array, options: Options) -> Array:
    """One weight per class, in the layout and dtype of the logits."""
    weights = Choice.make(options.logits(logits), options).weights()
    return options.axes.split(weights.astype(result_dtype(logits)))
