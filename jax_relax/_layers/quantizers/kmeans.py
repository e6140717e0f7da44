"""A codebook that starts from data."""

import functools
import math
import numbers
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_relax._core.arguments.checks import check_key, check_real, working_dtype
from jax_relax._core.arithmetic.products import Products, pairwise
from jax_relax._core.logits import nan_where
from jax_relax._core.runtime.compiled import compiled
from jax_relax._core.runtime.jax_internals import without_scan3
from jax_relax._layers.quantizers.averages import largest_distinct
from jax_relax._layers.quantizers.codes import count_codes
from jax_relax._layers.tokens import Tokens, check_dtype
from jax_relax._selection.lookup import lookup

# In typical gaps between two inputs: how far away an outlier counts as being, so that sums of
# squares stay finite, and how far a spare code starts from an input.
_FURTHEST = 2.0**40
_SPARE_OFFSET = 2.0**-6


def kmeans_init(
    inputs: ArrayLike, *, mask: ArrayLike | None = None, iterations: int = 10
) -> jax.nn.initializers.Initializer:
    """An initialiser for a quantiser's `codebook_init`, which clusters these inputs by k-means.

    It seeds the codes by greedy k-means++. Each iteration then moves a code to the mean of the
    inputs nearest to it, or, if it has none, to an input far from its own code. That lowers
    `sum(|input - nearest code| ** 2)`. For a `ResidualQuantizer`, each stage is fitted to what the
    earlier ones leave.

    With fewer distinct inputs than codes, each gets a code, and the spare codes start near them.

    Inside a compact Linen module, `kmeans_init(x)` fits the batch that `init` is given.

    Arthur and Vassilvitskii (2007), k-means++: The Advantages of Careful Seeding.

    Args:
        inputs: `[*tokens, features]`, a sample of what the quantiser will be given. Vectors that
            are not finite are left out.
        mask: `[*tokens]`, False for padding, which may hold NaN.
        iterations: How many times the codes are moved after seeding.

    Returns:
        `init(key, shape, dtype)`, for the shape `[num_codes, features]` or
        `[num_quantizers, num_codes, features]`. Its result has no gradient. If no vector is left
        to fit, it raises an error, or gives NaN while it is traced.

    Examples:
        >>> import jax.numpy as jnp, jax_relax as rx
        >>> from flax import nnx
        >>> inputs = jnp.array([[100.0], [102.0], [500.0], [504.0]])
        >>> start = rx.kmeans_init(inputs)
        >>> layer = rx.nnx.VectorQuantizer(2, 1, codebook_init=start, rngs=nnx.Rngs(0))
        >>> print(layer(inputs).quantized.ravel())
        [101. 101. 502. 502.]
    """
    inputs = check_real("inputs", inputs)
    if inputs.ndim == 0:
        raise ValueError("inputs must be vectors, [*tokens, features], got a scalar.")
    if not isinstance(iterations, numbers.Integral):
        raise TypeError(
            f"iterations must be a Python int, got {iterations!r}. Under jit, make it static."
        )
    if iterations < 0:
        raise ValueError(f"iterations must be at least 0, got iterations={iterations}.")
    tokens = Tokens.check(lax.stop_gradient(inputs), mask, inputs.shape[-1], None)
    # Unlike a closure, this can be pickled with a Linen module.
    return functools.partial(_initialize, tokens, int(iterations))


def _initialize(
    tokens: Tokens, iterations: int, key: Array, shape: Sequence[int], dtype: DTypeLike = np.float32
) -> Array:
    shape, features = tuple(shape), tokens.vectors.shape[-1]
    if len(shape) not in (2, 3) or shape[-1] != features:
        raise ValueError(
            f"kmeans_init was given inputs with {features} features, and cannot start a codebook "
            f"of shape {shape}. Pass the vectors that reach the quantiser, after any encoder."
        )
    check_dtype(dtype)
    key, dtype = check_key(key, "kmeans_init"), jax.dtypes.canonicalize_dtype(dtype)
    codebook = _fit_stages(key, tokens, iterations=iterations, shape=shape, dtype=dtype)
    if not isinstance(codebook, jax.core.Tracer) and not jnp.isfinite(codebook).all():
        raise ValueError(
            f"kmeans_init needs at least one unmasked vector that is finite, and codes that fit "
            f"{dtype}. Check inputs, of shape {tokens.vectors.shape}, and that mask keeps by True."
        )
    return codebook


@compiled(lambda *_, **__: PartitionSpec(), static=("iterations", "shape", "dtype"))
def _fit_stages(
    key: Array, tokens: Tokens, *, iterations: int, shape: tuple[int, ...], dtype: np.dtype
) -> Array:
    *stages, num_codes, features = shape
    vectors = tokens.vectors.reshape(-1, features)
    vectors = vectors.astype(working_dtype(vectors.dtype, dtype))
    keep = tokens.keep.ravel() & jnp.isfinite(vectors).all(axis=-1)
    if not len(vectors):
        return nan_where(jnp.ones(shape, bool), dtype)
    # As a copy of a real input, padding does no harm in any sum or draw.
    vectors = jnp.where(keep[:, None], vectors, vectors[jnp.argmax(keep)])
    unit_key, key = jax.random.split(key)
    unit = _typical_gap(unit_key, vectors, keep)

    def add_stage(residuals: Array, key: Array) -> tuple[Array, Array]:
        codebook = lax.fori_loop(
            0,
            iterations,
            lambda _, codebook: _moved(codebook, residuals, keep, unit),
            _seeds(key, residuals, keep, unit, num_codes),
        ).astype(dtype)
        # The next stage also makes up for this one's rounding.
        stored = codebook.astype(residuals.dtype)
        return residuals - stored[_nearest(residuals, stored, unit)], codebook

    with without_scan3():
        _, codebooks = lax.scan(add_stage, vectors, jax.random.split(key, math.prod(stages)))
    return codebooks.reshape(shape) + nan_where(~keep.any(), dtype)


def _seeds(key: Array, vectors: Array, keep: Array, unit: Array, num_codes: int) -> Array:
    """Each seed is the best of a few inputs, drawn by their squared distance from the others."""
    points = _in_units(vectors, unit)
    first_key, key = jax.random.split(key)
    first = _draw(first_key, keep.astype(points.dtype))
    shifted = points - points[first, None]
    squares = jnp.sum(jnp.square(shifted), axis=-1)

    def add_seed(errors: Array, key: Array) -> tuple[Array, Array]:
        draw_key, noise_key = jax.random.split(key)
        is_spare = ~errors.any()
        weights = jnp.where(is_spare, keep.astype(errors.dtype), errors)
        tried = _draw(draw_key, weights, (2 + int(math.log(num_codes)),))
        # A product is exact enough to compare them, but would not give a seed an error of 0.
        rough = squares[:, None] + squares[None, tried]
        rough -= 2 * pairwise(Products().full, shifted, shifted[tried])
        best = tried[jnp.argmin(jnp.clip(rough, 0, errors[:, None]).sum(axis=0))]
        errors = jnp.minimum(errors, jnp.sum(jnp.square(points - points[best, None]), axis=-1))
        offset = _SPARE_OFFSET * unit * jax.random.normal(noise_key, points.shape[1:], points.dtype)
        return errors, vectors[best] + jnp.where(is_spare, offset, 0)

    keys = jax.random.split(key, num_codes - 1)
    _, others = lax.scan(add_seed, jnp.where(keep, squares, 0), keys)
    return jnp.concatenate([vectors[first][None], others])


def _moved(codebook: Array, vectors: Array, keep: Array, unit: Array) -> Array:
    """One of Lloyd's iterations."""
    nearest = jnp.where(keep, _nearest(vectors, codebook, unit), -1)
    counts = count_codes(nearest, len(codebook))
    # Added up as gaps, the inputs lose nothing to an offset, and equal ones give their own value.
    gaps = jnp.where(keep[:, None], vectors - codebook[nearest], 0)
    sums = jax.ops.segment_sum(gaps, nearest, len(codebook))
    means = codebook + sums / jnp.maximum(counts, 1)[:, None].astype(sums.dtype)

    is_empty = counts == 0
    worst = largest_distinct(jnp.sum(jnp.square(_in_units(gaps, unit)), axis=-1), len(codebook))
    rows = worst[jnp.cumsum(is_empty, dtype=jnp.int32) - 1]
    return jnp.where((is_empty & (rows >= 0))[:, None], vectors[rows], means)


def _nearest(vectors: Array, codebook: Array, unit: Array) -> Array:
    queries, keys = _in_units(vectors, unit), _in_units(codebook, unit)
    return lookup(queries, keys, jnp.arange(len(keys), dtype=jnp.int32), score="l2", temperature=1)


def _typical_gap(key: Array, vectors: Array, keep: Array) -> Array:
    """Between two inputs, as a power of 2. It is a geometric mean, which outliers barely move."""
    partners = _draw(key, keep.astype(vectors.dtype), keep.shape)
    gaps = jnp.max(jnp.abs(vectors - vectors[partners]), axis=-1)
    counts = keep & (gaps > 0)
    exponents = jnp.where(counts, jnp.frexp(gaps)[1] - 1, 0).astype(gaps.dtype)
    mean = exponents.sum() / jnp.maximum(counts.sum(dtype=gaps.dtype), 1)
    return jnp.ldexp(jnp.ones((), gaps.dtype), mean.astype(jnp.int32))


def _in_units(vectors: Array, unit: Array) -> Array:
    return jnp.clip(vectors / unit, -_FURTHEST, _FURTHEST)


def _draw(key: Array, weights: Array, shape: tuple[int, ...] = ()) -> Array:
    """Indices, in proportion to their weights."""
    return jax.random.choice(key, len(weights), shape, p=weights)
