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


def entmax_slopes(weights, alpha):
    """The `slopes` of a pullback. A weight that is 0, or capped at 1, has none."""
    is_free = (weights > 0) & (weights < 1)
    return np.power(weights, 2.0 - alpha, where=is_free, out=np.zeros_like(weights))


def long_pullback(slopes, cotangent):
    """`pullback`, for rows too long to hold the difference of every pair."""
    s, g = np.float64(slopes), np.float64(cotangent)
    total = np.maximum(s.sum(axis=-1, keepdims=True), 1e-300)
    return s * (g - (s * g).sum(axis=-1, keepdims=True) / total)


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


def choice_temperature(scores, where=True):
    """What `"auto"` is for each row of a choice, if no score is padding."""
    where = np.broadcast_to(where, scores.shape)
    best = scores.max(-1, keepdims=True, where=where, initial=scores.min())
    gaps = np.where(where, best - scores, 0)
    apart = np.sum(gaps > 0, -1, keepdims=True)
    roots = np.sort(gaps)[..., :-1] ** 0.25
    trimmed = roots.sum(-1, keepdims=True) / np.maximum(apart - 2, 1)
    reach = np.where(apart > 2, 8 * trimmed**4, np.inf)
    shares = where * np.divide(reach, gaps, out=np.ones(gaps.shape), where=gaps > reach) ** 4
    others = np.maximum(shares.sum(-1, keepdims=True) - 1, 1)
    mean_gap = np.sum(shares * gaps, -1, keepdims=True) / others
    return np.where(mean_gap > 0, (1 / 4 + 1 / others) * mean_gap, 1)


def attention(query, key, value, *, alpha=1.5, bias=0, seen=True, scale=None, temperature=1):
    """In float64. Also returns a function from the result's cotangent to those of the inputs."""
    given = [np.float64(x) for x in (query, key, value)]
    heads = query.shape[-2]
    q, k, v = (np.repeat(x, heads // x.shape[-2], -2).swapaxes(-2, -3) for x in given)
    scale = np.float64(query.shape[-1] ** -0.5 if scale is None else scale)
    products, temperature = q @ k.swapaxes(-1, -2), np.float64(temperature)
    scores = (scale * products + np.float64(bias)) / temperature
    seen = np.broadcast_to(seen, scores.shape)
    p = entmax(np.where(seen, scores, scores.min() - 1e4), alpha) * seen

    def gradients(cotangent):
        g = np.float64(cotangent).swapaxes(-2, -3)
        slopes, d_p = np.where(p > 0, p ** (2 - alpha), 0), g @ v.swapaxes(-1, -2)
        total = np.maximum(slopes.sum(-1, keepdims=True), 1e-300)
        d_bias = slopes * (d_p - (slopes * d_p).sum(-1, keepdims=True) / total) / temperature
        d_products = scale * d_bias
        per_head = d_products @ k, d_products.swapaxes(-1, -2) @ q, p.swapaxes(-1, -2) @ g
        found = {
            name: d.swapaxes(-2, -3).reshape(*x.shape[:-1], -1, x.shape[-1]).sum(-2)
            for name, d, x in zip(("query", "key", "value"), per_head, given, strict=True)
        }
        per_score = {"bias": d_bias, "scale": d_bias * products, "temperature": -d_bias * scores}
        shapes = {"bias": np.shape(bias), "scale": scale.shape, "temperature": temperature.shape}
        return found | {name: summed_to(d, shapes[name]) for name, d in per_score.items()}

    return (p @ v).swapaxes(-2, -3), gradients


def summed_to(x, shape):
    padded = (1,) * (x.ndim - len(shape)) + shape
    return x.sum(tuple(a for a, size in enumerate(padded) if size == 1)).reshape(shape)


def seen_keys(
    queries, keys, *, is_causal=False, query_seq_lengths=None, key_value_seq_lengths=None
):
    seen = np.tri(queries, keys, dtype=bool) | (not is_causal)
    positions = np.arange(queries)[:, None], np.arange(keys)
    for at, lengths in zip(positions, (query_seq_lengths, key_value_seq_lengths), strict=True):
        if lengths is not None:
            seen = seen & (at < np.asarray(lengths)[..., None, None, None])
    return seen
