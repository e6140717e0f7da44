"""Sparse attention as a pure function."""

from jax import Array
from jax.typing import ArrayLike

from jax_relax._attention import chunks, fused
from jax_relax._attention.call import Call, check_inputs
from jax_relax._attention.limits import Limits, Window
from jax_relax._core.arguments.checks import check_flags, check_real, working_dtype
from jax_relax._core.arguments.implementations import is_fused
from jax_relax._core.arithmetic.products import full_precision
from jax_relax._core.temperature import Temperature
from jax_relax._methods.names import as_method
from jax_relax._methods.protocol import Method


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    method: str | Method = "entmax15",
    temperature: Temperature = 1.0,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: Window | None = None,
    implementation: str | None = None,
    forward_mode: bool = False,
) -> Array:
    """`jax.nn.dot_product_attention` with a sparse map in place of softmax, in linear memory.

    For each head, `method((scale * query @ key.T + bias) / temperature) @ value`.

    The arguments that hide keys combine. An additive mask belongs in `bias`: as `mask` it is an
    error, or gives NaN if it is traced.

    Long causal or windowed attention skips most of the scores that it hides.

    Past `2 ** 20` scores on a CPU, and `2 ** 27` elsewhere, the queries are taken in chunks, which
    the backward pass scores again. A symbolic length, in `jax.export`, is not chunked. A dense mask
    or bias is read in place, though a bias that is differentiated has a gradient of its own size.
    Grouped keys and values are not copied for each query head.

    The fused kernels find each threshold to about 1e-4, which is below the rounding of their
    dtypes. Where a query reads a single key, they leave about 1e-7 of the usual gradient, over the
    temperature, in place of zero. An unmasked NaN reaches the same results as in XLA; it makes the
    gradients of its head's queries and keys NaN, and leaves those of the values finite.

    Correia, Niculae and Martins (2019),
    [Adaptively Sparse Transformers](https://arxiv.org/abs/1909.00015).

    Args:
        query: `[*batch, Q, heads, D]`.
        key: `[*batch, K, kv_heads, D]`. Each of its heads serves `heads // kv_heads` neighbouring
            query heads.
        value: `[*batch, K, kv_heads, Dv]`.
        bias: Broadcasts to the scores, `[*batch, heads, Q, K]`. An entry of `-inf` masks.
        mask: Booleans or 0/1 integers that broadcast likewise; True keeps. Masked keys and values
            may hold NaN.
        method: Any method that draws no noise, such as `"sparsemax"`, `"softmax"` or an `Entmax`,
            whose alpha has shape `[heads, 1, 1]` for one per head.
        temperature: As in `one_hot`, with the scores as its logits. `"auto"` fits one to each
            query and head, from the keys that it sees.
        scale: Of the dot products; `1 / sqrt(D)` by default. It may be traced or learned.
        is_causal: Query `i` sees only keys 0 to `i`.
        query_seq_lengths: Integers of shape `[*batch]`. The queries from there on are padding,
            which may hold NaN and gives zeros.
        key_value_seq_lengths: Likewise. The keys from there on are masked.
        local_window_size: `(left, right)`, or one integer for both. Query `i` sees only keys
            `i - left` to `i + right`.
        implementation: `"xla"`, which None means too, or `"fused"` for the hand-written kernels
            when JAX has a GPU. They take `"entmax15"` and `"sparsemax"`, in bfloat16 or float16,
            with heads up to 128 wide, and no `bias`, `mask`, `local_window_size`,
            `temperature="auto"` or `forward_mode`.
        forward_mode: As in `one_hot`.

    Returns:
        `[*batch, Q, heads, Dv]`, in the dtype of the inputs. A query that sees no key gives zeros.

    Examples:
        >>> import jax.numpy as jnp, jax_relax as rx
        >>> keys = jnp.array([4.0, 4.0, 0.0]).reshape(1, 3, 1, 1)
        >>> values = jnp.array([1.0, 2.0, 1000.0]).reshape(1, 3, 1, 1)
        >>> print(rx.dot_product_attention(jnp.ones((1, 1, 1, 1)), keys, values).ravel())
        [1.5]
    """
    method = as_method(method)
    if method.needs_key:
        raise ValueError(
            f"dot_product_attention takes a deterministic method, and {type(method).__name__} "
            "draws noise. Pass 'entmax15', 'sparsemax' or 'softmax', or use an attention_fn module."
        )
    if bias is not None and check_real("bias", bias).dtype == bool:
        raise TypeError("bias is added to the scores, but has dtype bool. Pass it as mask=.")
    inputs = check_inputs(query, key, value)
    is_half = inputs[0].dtype != working_dtype(inputs[0].dtype)
    limits = Limits.check(
        inputs[0].shape[:-3], is_causal, query_seq_lengths, key_value_seq_lengths, local_window_size
    )
    call = Call.check(
        inputs,
        bias,
        None if mask is None else check_flags("mask", mask, "pass it as bias="),
        limits,
        scale,
        method=method,
        temperature=temperature,
        hard=False,
        key=None,
        forward_mode=forward_mode,
        precision=None if is_half else full_precision(),
    )
    return fused.attend(call, method) if is_fused(implementation) else chunks.attend(call)
