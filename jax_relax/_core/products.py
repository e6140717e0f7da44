"""Matrix products, each at the precision that its purpose needs. All accumulate in float32."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jax_relax._core import rules
from jax_relax._core.checks import working_dtype


@dataclasses.dataclass(frozen=True)
class Products:
    """The products of one call. Their operands are widened, so that cotangents add up in float32.

    Attributes:
        precision: The caller's, for every product; or None.
        half: The half-precision dtype that the caller's operands all had, or None.
    """

    precision: lax.PrecisionLike = None
    half: np.dtype | None = None

    @classmethod
    def of(cls, precision: lax.PrecisionLike, *dtypes: DTypeLike) -> "Products":
        """For operands of these dtypes."""
        dtype, *others = {np.dtype(dtype) for dtype in dtypes}
        return cls(
            precision, dtype if not others and dtype in (jnp.bfloat16, jnp.float16) else None
        )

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
        assert self.half is not None
        exact = lax.DotAlgorithm(self.half, self.half, np.float32)
        # Only CUDA takes an algorithm that narrows the arrays too, or one for float16 at all.
        others = lax.DotAlgorithmPreset.BF16_BF16_F32 if self.half == jnp.bfloat16 else "highest"
        cuda, default = (functools.partial(_matmul, precision=p) for p in (exact, others))
        return lax.platform_dependent(a, b, cuda=cuda, default=default)


def pairwise(product: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
    """`product(a, b.T)`, with no transposed copy of `b` or of its cotangent."""
    return jax.vmap(product, (None, 0), 1)(a, b)


def full_precision() -> lax.PrecisionLike:
    """The highest, unless the user has set JAX's default."""
    return jax.config.jax_default_matmul_precision or "highest"  # type: ignore[attr-defined]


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
