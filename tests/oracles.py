"""Reference implementations in NumPy, which share no code with the library."""

import decimal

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


def pullback(slopes, cotangent):
    """`(diag(s) - s s^T / sum(s)) @ g`, from differences of `g`, so that nothing cancels."""
    s, g = np.float64(slopes), np.float64(cotangent)
    differences = g[..., :, None] - g[..., None, :]
    return s * (differences * s[..., None, :]).sum(axis=-1) / s.sum(axis=-1, keepdims=True)


def two_class_entmax(lead, alpha):
    """Solves `p ** b - (1 - p) ** b = b * lead` by bisection, with `b = alpha - 1`."""
    low, high, bend = 0.0, 0.5, alpha - 1
    for _ in range(200):
        small = (low + high) / 2
        too_small = (1 - small) ** bend - small**bend > bend * float(lead)
        low, high = (small, high) if too_small else (low, small)
    return np.array([1 - low, low])


def entmax_in_decimals(z, alpha, k):
    """By bisection with 160 digits, which hold the margin of a small weight at a large alpha."""
    with decimal.localcontext(prec=160):
        bend, z = decimal.Decimal(alpha) - 1, [decimal.Decimal(float(x)) for x in z]

        def weights(threshold):
            margins = (float(bend * max(x - threshold, 0)) for x in z)
            return np.minimum([margin ** (1 / float(bend)) for margin in margins], 1)

        low, high = min(z) - 1, max(z)
        for _ in range(520):
            middle = (low + high) / 2
            low, high = (middle, high) if weights(middle).sum() >= k else (low, middle)
        return weights(low)
