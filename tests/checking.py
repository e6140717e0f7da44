"""Assertions, and ways of running a function, that several test files share."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import oracles
from jax.sharding import Mesh


def assert_close(actual, expected, tolerance=1e-5):
    """Compares pytrees, shapes included. NaN is close to nothing."""

    def compare(a, b):
        assert np.shape(a) == np.shape(b)
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, equal_nan=False)

    if isinstance(actual, jax.Array | np.ndarray | np.generic):
        compare(actual, expected)
    else:
        jax.tree.map(compare, actual, expected)


def assert_relatively_close(actual, expected, tolerance):
    """Entry by entry, however small. Float32 has no normal number below 1e-38."""
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(
        np.float64(actual), expected, rtol=tolerance, atol=1e-37, equal_nan=False
    )


def assert_close_in_norm(actual, expected, tolerance):
    """For half precision, where rounding moves a few classes across the edge of the support."""

    def compare(path, a, b):
        assert np.shape(a) == np.shape(b), path
        a, b = np.float64(a), np.float64(b)
        assert np.linalg.norm(a - b) <= tolerance * np.linalg.norm(b), path

    jax.tree.map_with_path(compare, actual, expected)


def cotangent_for(result):
    return oracles.normal(9, *result.shape).astype(result.dtype)


def with_cotangents(function, inputs):
    """`function(**inputs)` and each input's cotangent, given `cotangent_for` the result."""

    def both(inputs):
        result, pullback = jax.vjp(lambda inputs: function(**inputs), inputs)
        return result, pullback(cotangent_for(result))[0]

    return jax.device_get(jax.jit(both)(inputs))


def attention_by_oracle(inputs, **options):
    """What `with_cotangents` should give for attention."""
    result, gradients = oracles.attention(**inputs, **options)
    found = gradients(cotangent_for(result.astype(inputs["query"].dtype)))
    return result, {name: found[name] for name in inputs}


def assert_follows(counts, probabilities):
    """Each count is within five standard deviations of its expectation."""
    counts, probabilities = np.asarray(counts, np.float64), np.asarray(probabilities, np.float64)
    expected = counts.sum() * probabilities
    assert np.all(np.abs(counts - expected) <= 5 * np.sqrt(expected * (1 - probabilities)))


def compiled_text(f, *args):
    return jax.jit(f).lower(*args).compile().as_text()


def compiled_ops(f, *args):
    """The names of the operations left after compilation."""
    return set(re.findall(r" ([a-z][\w-]*)\(", compiled_text(f, *args)))


def temporary_bytes(f, *args):
    return jax.jit(f).lower(*args).compile().memory_analysis().temp_size_in_bytes


def cpu_mesh(axis_type):
    return Mesh(np.array(jax.devices("cpu")), ("x",), axis_types=(axis_type,))


def _stacked(f, *args):
    return jax.tree.map(lambda *xs: jnp.stack(xs), *map(f, *args))


# Each maps `f` over a leading axis of size 4, in its own way.
MAPPERS = {
    "eager": _stacked,
    "jit": lambda f, *args: _stacked(jax.jit(f), *args),
    "vmap": lambda f, *args: jax.vmap(f)(*args),
    "scan": lambda f, *args: jax.lax.scan(lambda _, xs: (None, f(*xs)), None, args)[1],
    "pmap": lambda f, *args: jax.pmap(f, devices=jax.devices("cpu"))(*args),
}
