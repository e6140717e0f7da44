"""Reference implementations in NumPy, which share no code with the library."""

import numpy as np


def softmax(z):
    z = np.asarray(z, np.float64)
    mass = np.exp(z - z.max(axis=-1, keepdims=True))
    return mass / mass.sum(axis=-1, keepdims=True)


def sparsemax(z):
    """By sorting, as in Martins and Astudillo (2016)."""
    z = np.asarray(z, np.float64)
    z = z - z.max(axis=-1, keepdims=True)
    running = np.cumsum(-np.sort(-z, axis=-1), axis=-1)
    threshold = ((running - 1) / np.arange(1, z.shape[-1] + 1)).max(axis=-1, keepdims=True)
    return np.maximum(z - threshold, 0)


def entmax(z, alpha, k=1):
    """By bisection in float64; capped at 1 and summing to `k`."""
    z, bend = np.asarray(z, np.float64), np.float64(alpha) - 1
    z = z - np.sort(z, axis=-1)[..., -k, None]

    def weights(threshold):
        margin = np.minimum(z - threshold, 0)
        if bend == 0:
            return np.exp(margin)
        with np.errstate(divide="ignore"):
            return np.exp(np.log1p(np.maximum(bend * margin, -1)) / bend)

    low = np.zeros_like(z[..., :1])
    high = low + np.log(z.shape[-1]) + 1
    for _ in range(70):
        middle = (low + high) / 2
        enough = weights(middle).sum(axis=-1, keepdims=True) >= k
        low, high = np.where(enough, middle, low), np.where(enough, high, middle)
    return weights(low)


def gradient(f, x, step=1e-6):
    """Central differences of a scalar function."""
    x = np.asarray(x, np.float64)
    bumps = step * np.eye(x.size).reshape(x.size, *x.shape)
    return np.array([(f(x + bump) - f(x - bump)) / (2 * step) for bump in bumps]).reshape(x.shape)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)
