"""Matrix products, each at the precision that its purpose needs. All accumulate in float32."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jax_relax._core.arguments.checks import working_dtype
from jax_relax._core.derivatives import rules
from jax_relax._core.runtime import platforms


@dataclasses.dataclass(frozen=True)
class Products:
    """The products of one call. Their operands are widened, so that cotangents add up in float32.

    Attributes:
        precision: The caller's, for every product; or None.
        half: The half-precision dtype that the caller's operands all had. None if they had none,
            or if the caller asked for more than the default precision.
    """

    precision: lax.PrecisionLike = None
    half: np.dtype | None = None

    @classmethod
    def of(cls, precision: lax.PrecisionLike, *dtypes: DTypeLike) -> "Products":
        """For operands of these dtypes."""
        dtype, *others = {np.dtype(dtype) for dtype in dtypes}
        is_half = not others and dtype in (jnp.bfloat16, jnp.float16)
        asked = _users_default() if precision is None else precision
        is_default = asked in (None, "default", lax.Precision.DEFAULT)
        return cls(asked, dtype if is_half and is_default else None)

    @classmethod
    def for_table(
        cls, precision: lax.PrecisionLike, table: Array, forward_mode: bool
    ) -> "Products":
        """For weights and a table. In forward mode, the weights' tangent must not be rounded."""
        return cls(precision) if forward_mode else cls.of(precision, table.dtype)

    def scores(self, a: Array, b: Array) -> Array:
        """`a @ b` for two of the caller's operands."""
        if self.half is None:
            return self.full(a, b)
        # The cotangent is not in half precision, so the backward pass is that of the full product.
        return rules.stand_in(self._narrow(*lax.stop_gradient((a, b))), self.full(a, b))

    def blend(self, weights: Array, table: Array) -> Array:
        """`weights @ table`, whose cotangent is in the table's dtype."""
        if self.half is None:
            return self.full(weights, table)
        for_table = self.full(lax.stop_gradient(weights), table)
        return rules.stand_in(for_table, for_table + self._narrow(rules.variation(weights), table))

    def steer(self, change: Array, table: Array) -> Array:
        """`change @ table`, which only steers a gradient, and so has JAX's default precision."""
        if self.half is None:
            return _matmul(change, table, self.precision)
        return self._narrow(change, table)

    def full(self, a: Array, b: Array) -> Array:
        """`a @ b` in full precision, unless the user has set one.

        Left alone, a GPU or TPU rounds float32 operands to 11 bits or fewer.
        """
        return _matmul(a, b, full_precision() if self.precision is None else self.precision)

    def _narrow(self, a: Array, b: Array) -> Array:
        """With operands in half precision, when transposed too. Exact if they came from it."""
        if working_dtype(a.dtype, b.dtype) != np.float32:
            return self.full(a, b)
        # One pass of a TPU holds bfloat16, and does not hold float16.
        exact = lax.DotAlgorithmPreset.BF16_BF16_F32 if self.half == jnp.bfloat16 else "highest"
        widened = functools.partial(_matmul, precision=self.precision or exact)
        wide = a.astype(jnp.float32), b.astype(jnp.float32)
        return platforms.on_gpu(functools.partial(_in_half, self.half), widened, *wide)


def pairwise(product: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
    """`product(a, b.T)`, with no transposed copy of `b` or of its cotangent."""
    return jax.vmap(product, (None, 0), 1)(a, b)


def full_precision() -> lax.PrecisionLike:
    """The highest, unless the user has set JAX's default."""
    return _users_default() or "highest"


def check_precision(precision: lax.PrecisionLike) -> lax.PrecisionLike:
    """Refuses what `jnp.matmul` would, even in a call that takes no product."""
    if precision is not None:
        vector = jax.ShapeDtypeStruct((1,), jnp.float32)
        try:
            hash(precision)
            jax.eval_shape(functools.partial(_matmul, precision=precision), vector, vector)
        except (TypeError, ValueError) as error:
            raise ValueError(
                "precision must be None, 'default', 'high', 'highest' or anything else that "
                f"jnp.matmul takes, got {precision!r}."
            ) from error
    return precision


def _matmul(a: Array, b: Array, precision: lax.PrecisionLike) -> Array:
    dtype = working_dtype(a.dtype, b.dtype)
    return jnp.matmul(a.astype(dtype), b.astype(dtype), precision=precision)


def _users_default() -> str | None:
    return jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]


def _half_matmul(half: np.dtype, a: Array, b: Array) -> Array:
    a, b = a.astype(half), b.astype(half)
    return jnp.matmul(a, b, precision="default", preferred_element_type=jnp.float32)


def _half_pullback(
    half: np.dtype, operands: tuple[Array, Array], cotangent: Array
) -> tuple[Array, Array]:
    a, b = operands
    for_a, for_b = _half_matmul(half, cotangent, b.mT), _half_matmul(half, a.mT, cotangent)
    return rules.summed_to(for_a, a), rules.summed_to(for_b, b)


# JAX's own transpose would take float32 operands and round its result. A `DotAlgorithm` has the
# right one, but XLA cannot compile that for float16 vectors, nor for bfloat16 on a T4.
_in_half = jax.custom_vjp(_half_matmul, nondiff_argnums=(0,))
_in_half.defvjp(lambda half, a, b: (_half_matmul(half, a, b), (a, b)), _half_pullback)
