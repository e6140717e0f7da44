"""Each discrete step gets one verdict, from the step and the uses of its result alone."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.nn import log_softmax, one_hot, sigmoid, softmax
from jax.scipy import special
from jax.scipy.ndimage import map_coordinates
from oracles import normal

import jax_relax as rx

N, KEY, sg = 5, jax.random.key(0), lax.stop_gradient
X, U, T = normal(0, 3, N), normal(1, 3, N), jnp.asarray(normal(2, N))
KNOTS = np.linspace(-3, 3, N, dtype="f4")


def best(x):
    return x.argmax(-1)


def rows(table, indices):
    return jnp.take_along_axis(table, indices, axis=-1)


def spline(x, u):
    piece = (x[..., None] >= KNOTS[:-1]) & (x[..., None] < KNOTS[1:])
    start, height, slope = (jnp.sum(piece * a[:-1], -1) for a in (KNOTS, u[0], u[1]))
    return height + slope * (x - start)


def b_spline(x, u):
    x = x[..., None]
    basis = ((x >= KNOTS[:-1]) & (x < KNOTS[1:])).astype(float)
    return ((x - KNOTS[:-2]) * basis[..., :-1] + (KNOTS[2:] - x) * basis[..., 1:]) @ u[0, :3]


def polynomials(x, u):
    x = x[..., None]
    return jnp.where((x >= KNOTS[:-1]) & (x < KNOTS[1:]), u[0, :-1] * x + u[1, :-1], 0).sum(-1)


def lerp(x, u):
    below = jnp.floor(x)
    left, right = (u[0][below.astype(int) + n] for n in (0, 1))
    return left + (x - below) * (right - left)


def huber(error):
    return jnp.where(abs(error) < 0.3, error**2 / 2, 0.3 * (abs(error) - 0.15))


def sinc(x, u):
    is_small = abs(x) < 1e-3
    safe = jnp.where(is_small, 1, x)
    return jnp.where(is_small, 1 - x**2 / 6, jnp.sin(safe) / safe)


def distances(x, u):
    return jnp.sum((x[:, None] - u) ** 2, -1)


def chamfer(x, u):
    table = jnp.linalg.norm(x[:, None] - u[None], axis=-1)
    there, back = x - u[table.argmin(1)], u - x[table.argmin(0)]
    return jnp.linalg.norm(there, axis=-1).mean() + jnp.linalg.norm(back, axis=-1).mean()


def expanded(x, u, factor=2):
    return jnp.sum(x**2, -1, keepdims=True) - factor * x @ u.T + jnp.sum(u**2, -1)


def unit(x):
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True)


def nearest(x, u):
    return u[distances(x, u).argmin(-1)]


def best_trajectory(x, u):
    def error(paths):
        return jnp.linalg.norm(paths - u[:2], axis=-1).mean(-1)

    paths = jnp.stack([x, x**2], 1)
    return error(paths[error(paths).argmin()])


def residual_stages(x, u):
    def stage(residual, codes):
        residual -= nearest(residual, codes)
        return residual, jnp.sum(residual**2)

    return lax.scan(stage, x, u[:, None] + u)[1]


def vq_vae(x, u):
    """With channels first, and codes as columns."""
    z, codes = jnp.tanh(x.T @ jnp.tile(u, 2)[:, :6]).reshape(N, 2, 3), u.T
    flat = z.transpose(1, 2, 0).reshape(-1, N)
    table = jnp.square(flat).sum(1)[:, None] - 2 * (flat @ codes) + jnp.square(codes).sum(0)
    q = codes.T[jnp.argmax(-table, 1).reshape(2, 3)].transpose(2, 0, 1)
    losses = jnp.mean((q - sg(z)) ** 2) + 0.25 * jnp.mean((sg(q) - z) ** 2)
    return losses + jnp.sin(z + sg(q - z)).sum()


def two_hot(x, u):
    below, above = jnp.floor(x), jnp.ceil(x)
    share = ((above - x) / (above - below + 1e-5))[..., None]
    return one_hot(below.astype(int), N) * share + one_hot(above.astype(int), N) * (1 - share)


CONTINUOUS = {
    "relu": lambda x, u: jnp.where(x > 0, x, 0) + x * (x >= 0) + x * jnp.heaviside(x, 0.0),
    "a flag beside an equal float": lambda x, u: jnp.where((x > 0) | False, x, 0.0),
    "prelu": lambda x, u: jnp.where(x > 0, x, u[0] * x),
    "maximum": lambda x, u: jnp.where(x > u, x, u),
    "two masks": lambda x, u: (lambda m: m * jnp.exp(x) + (1 - m) * (1 + x))(1.0 * (x > 0)),
    "spelt out twice": lambda x, u: jnp.where(x[0] @ u.T > 0, x[0] @ u.T, 0),
    "a rounded constant": lambda x, u: jnp.where(x > 0.1, 3 * x - 0.3, 0),
    "a large constant": lambda x, u: jnp.where(x > 5000, 5000, x),
    "zeros as an array": lambda x, u: jnp.where(x > 0, x, np.zeros(X.shape, "f4")),
    "a sigmoid's threshold": lambda x, u: x * (sigmoid(x) > 0.5),
    "activations": lambda x, u: jax.nn.elu(x) + jax.nn.leaky_relu(u) + jax.nn.hard_tanh(x * u),
    "more activations": lambda x, u: jax.nn.selu(x) + jax.nn.celu(u) + jax.nn.sparse_plus(x),
    "half precision": lambda x, u: huber(x.astype(jnp.bfloat16)),
    "huber": lambda x, u: huber(x - u),
    "a test for each piece": lambda x, u: (abs(x) < 1) * x**2 / 2 + (abs(x) >= 1) * (abs(x) - 0.5),
    "sRGB": lambda x, u: jnp.where(x < 0.0031308, 12.92 * x, 1.055 * x ** (1 / 2.4) - 0.055),
    "softplus": lambda x, u: jnp.where(x > 20, x, jax.nn.softplus(x)),
    "a signed logarithm": lambda x, u: jnp.sign(x) * jnp.log1p(abs(x)),
    "shrinkage": lambda x, u: jnp.sign(x) * jnp.maximum(abs(x) - u[0, 0], 0),
    "a clipped norm": lambda x, u: jnp.where(jnp.linalg.norm(x) > 1, x / jnp.linalg.norm(x), x),
    "a branch": lambda x, u: lax.cond(
        x[0, 0] > 0, lambda a: a * u, lambda a: jnp.sin(a) * u, x[0, 0]
    ),
    "special functions": lambda x, u: special.betaln(x**2, u**2) + special.gamma(jnp.exp(u)),
    "select": lambda x, u: jnp.select([x < 0, x < 1], [0 * x, x**2], 2 * x - 1),
    "piecewise": lambda x, u: jnp.piecewise(x, [x < 0], [jnp.sin, jnp.tanh]),
    "a uniform's cdf": lambda x, u: jnp.select(
        [x < u, x > u + 2, (x >= u) & (x <= u + 2)], [0, 1, (x - u) / 2]
    ),
    "copysign": lambda x, u: jnp.copysign(jnp.log1p(abs(x)), x),
    "an asymptote": lambda x, u: jnp.where(x < -9, jnp.exp(x), sigmoid(x)),
    "two-hot": two_hot,
    "a Chamfer distance": chamfer,
    "a codebook's two losses": lambda x, u: (
        lambda q: jnp.sum((sg(x) - q) ** 2) + jnp.linalg.norm(x - sg(q), axis=-1)
    )(u[distances(x, u).argmin(-1)]),
    "the nearest level": lambda x, u: (x - T[abs(x[..., None] - T).argmin(-1)]) ** 2,
    "k-means": lambda x, u: jnp.mean((u[distances(x, u).argmin(-1)] - x) ** 2),
    "an expanded distance": lambda x, u: jnp.mean((u[expanded(x, u).argmin(-1)] - x) ** 2),
    "half of it": lambda x, u: ((x - u[best(x @ u.T - 0.5 * (u * u).sum(-1))]) ** 2).sum(-1),
    "its root": lambda x, u: jnp.linalg.norm(
        x - one_hot(jnp.sqrt(jax.nn.relu(expanded(x, u).clip(0))).argmin(-1), 3) @ u, axis=-1
    ),
    "a VQ-VAE": vq_vae,
    "an inner product": lambda x, u: jnp.einsum("nd,nd->n", x, u[best(x @ u.T)]),
    "a cosine": lambda x, u: jnp.sum((unit(x) - unit(u)[best(x @ unit(u).T)]) ** 2),
    "two neighbours": lambda x, u: jnp.sum(
        (x[:, None] - u[lax.top_k(-expanded(x, u), 2)[1]]) ** 2, -1
    ),
    "weighted queries": lambda x, u: jnp.sum(x[:, :1] * (x - u[expanded(x, u).argmin(-1)]) ** 2),
    "clouds under vmap": lambda x, u: jax.vmap(chamfer)(jnp.stack([x, u]), jnp.stack([u, x**2])),
    "a table on a device": lambda x, u: jnp.sum(
        (x - jax.device_put(u)[distances(x, u).argmin(-1)]) ** 2
    ),
    "a one-hot that is written": lambda x, u: jnp.sum(
        (x - jnp.zeros((3, 3)).at[jnp.arange(3), expanded(x, u).argmin(-1)].set(1) @ u) ** 2
    ),
    "the best trajectory": best_trajectory,
    "padded queries": lambda x, u: jnp.mean((x - nearest(x, u)) ** 2, where=U[:, :1] > 0),
    "the nearest other": lambda x, u: jnp.sum(
        (x - x[(distances(x, x) + 1e9 * jnp.eye(3)).argmin(1)]) ** 2
    ),
    "the best of some, by a sum": lambda x, u: rows(x, best(x - 1e9 * (U > 0))[:, None]),
    "the likeliest of some": lambda x, u: rows(x, best(jnp.where(U > 0, softmax(x), 0))[:, None]),
    "elu by hand": lambda x, u: jnp.where(x > 0, x, u * jnp.expm1(jnp.where(x > 0, 0, x))),
    "a series": sinc,
    "a guarded logarithm": lambda x, u: jnp.where(x > 0, jnp.log(jnp.where(x > 0, x, 1)), 0),
    "a guarded division": lambda x, u: jnp.where(abs(x) > 1e-8, u / x, 0),
    "a guarded zero": lambda x, u: u / jnp.where(x == 0, 1, x),
    "a safe norm": lambda x, u: optax.safe_norm(x, 0.0, axis=-1),
    "checks": lambda x, u: jnp.where(jnp.isnan(x), 0, u) + jnp.where(jnp.isfinite(u), u, 0),
    "an offset": lambda x, u: x - jnp.floor(x) + (u - 2 * jnp.round(u / 2)),
    "lerp": lerp,
    "interp": lambda x, u: jnp.interp(x, jnp.sort(u[0]), u[1]),
    "map_coordinates": lambda x, u: map_coordinates(u, [abs(x), 2 * abs(x)], order=1),
    "a spline": spline,
    "a B-spline": b_spline,
    "polynomials": polynomials,
    "the minimum": lambda x, u: x[0][x[0].argmin()],
    "the flat maximum": lambda x, u: x.ravel()[x.argmax()],
    "row maxima": lambda x, u: x[jnp.arange(3), best(x)] + rows(u, best(u)[:, None])[:, 0],
    "under vmap": lambda x, u: jax.vmap(lambda x: x[x.argmax()], 1)(x),
    "the best log-probability": lambda x, u: rows(log_softmax(x), best(x)[:, None]),
    "the best logit": lambda x, u: rows(x, best(softmax(x))[:, None]),
    "the best of some": lambda x, u: rows(x, best(jnp.where(U > 0, x, -jnp.inf))[:, None]),
    "sorted": lambda x, u: rows(x, jnp.argsort(x)) + rows(u, jnp.argsort(u, descending=True)),
    "the best two": lambda x, u: x[0][jnp.argsort(-x[0])[:2]] + rows(u**3, lax.top_k(u, 2)[1]),
    "by a one-hot": lambda x, u: (x * one_hot(best(x), N)).sum(-1) + one_hot(best(u[0]), N) @ u[0],
    "by equality": lambda x, u: jnp.where(x == x.max(-1, keepdims=True), x, 0).sum(-1),
}


def spikes(x, u):
    def step(voltage, current):
        voltage = 0.9 * voltage + current
        return voltage * (1 - (voltage > 1)), None

    return lax.scan(step, jnp.zeros(N), x)[0]


def soft_reset(x, u):
    def step(voltage, current):
        spike = 1.0 * (voltage + current > 1)
        return voltage + current - 0.5 * spike, voltage

    return lax.scan(step, jnp.zeros(N), x)[1].max(0)


def until_the_end_token(x, u):
    def step(alive, scores):
        token = jax.random.categorical(KEY, scores)
        terms = alive * T[token], alive * log_softmax(scores)[token]
        return alive * (token != 0), terms

    rewards, logs = lax.scan(step, 1.0, x)[1]
    return rewards - 0.01 * logs


def masked_bonus(x, u):
    tokens = jax.random.categorical(KEY, x)
    logs, alive = rows(log_softmax(x), tokens[:, None])[:, 0], jnp.cumprod(tokens != 0)
    return jnp.sum(alive * T[tokens]) - jnp.sum(0.01 * alive * logs)


def renormalised(x, u):
    gates = jnp.where(softmax(x) > 0.1, softmax(x), 0)
    return gates / gates.sum(-1, keepdims=True)


JUMPS = {
    "a mask on the bonus alone": lambda x, u: (lambda a: T[a] + (a != 0) * log_softmax(x[0])[a])(
        draw(x[0])
    ),
    "a step": lambda x, u: jnp.where(x > 0, 5000, 0),
    "a tiny step": lambda x, u: jnp.where(x > 0, x + 1e-9, x),
    "a step on a large number": lambda x, u: jnp.where(x > 0, 1e6 + 1, 1e6),
    "a distant threshold": lambda x, u: jnp.where(x > 1e7, 0, x),
    "pieces that do not meet": lambda x, u: (x < 1) * x**2 / 2 + (x >= 1) * x,
    "a shifted branch": lambda x, u: jnp.where(x > 0, x + 1, 0),
    "select": lambda x, u: jnp.select([x < 0, x < 1], [0 * x, x**2 + 1], 3 * x),
    "piecewise": lambda x, u: jnp.piecewise(x, [x < 0], [jnp.sin, jnp.cos]),
    "copysign": lambda x, u: jnp.copysign(u, x),
    "a poor asymptote": lambda x, u: jnp.where(x < -3, jnp.exp(x), sigmoid(x)),
    "a small step far out": lambda x, u: jnp.where(x > 5000, x + 0.1, x),
    "another distance": lambda x, u: abs(x - u[distances(x, u).argmin(-1)]).sum(-1),
    "each feature's distance": lambda x, u: (x - u[distances(x, u).argmin(-1)]) ** 2,
    "another's neighbour": lambda x, u: jnp.sum((x - u[distances(x, u).argmin(1)[::-1]]) ** 2),
    "the wrong neighbour": lambda x, u: ((x - u[distances(x, u).argmin(0)]) ** 2).sum(-1),
    "a wrong expansion": lambda x, u: jnp.sum((x - u[expanded(x, u, 1.999).argmin(-1)]) ** 2),
    "an inner product's row": lambda x, u: jnp.sum((x - u[best(x @ u.T)]) ** 2),
    "a bias for each row": lambda x, u: jnp.sum((x - u[best(1e-6 * T[:3] - expanded(x, u))]) ** 2),
    "weighted features": lambda x, u: jnp.sum(T * (x - u[expanded(x, u).argmin(-1)]) ** 2),
    "a summed error": lambda x, u: jnp.sum((x - u[expanded(x, u).argmin(-1)]).sum(0) ** 2),
    "all pairs": lambda x, u: jnp.sum((x[:, None] - u[expanded(x, u).argmin(-1)]) ** 2),
    "all products": lambda x, u: x @ u[best(x @ u.T)].T,
    "a decoder beside the distance": lambda x, u: (lambda q: jnp.sum((q - x) ** 2 + 1e-6 * q))(
        u[expanded(x, u).argmin(-1)]
    ),
    "residual stages": residual_stages,
    "a weight for each row": lambda x, u: (lambda i: jnp.sum(T[i, None] * (x - u[i]) ** 2))(
        distances(x, u).argmin(-1)
    ),
    "clipped distances": lambda x, u: jnp.sum((x - u[distances(x, u).clip(4).argmin(-1)]) ** 2),
    "masked features": lambda x, u: jnp.where(U > 0, (x - nearest(x, u)) ** 2, 0).sum(),
    "a fill that may win": lambda x, u: rows(x, best(jnp.where(U > 0, x, 0))[:, None]),
    "a sample's score": lambda x, u: rows(x, jax.random.categorical(KEY, x)[:, None]),
    "scores with a bonus": lambda x, u: rows(x, best(x + 2 * (1 - sigmoid(u)))[:, None]),
    "a learned bound": lambda x, u: jnp.minimum(u + 0.1 * (x > 0), u[0, 0]),
    "learned bounds": lambda x, u: jnp.clip(u + 0.1 * (x > 0), -(u**2), u**2),
    "a clipped move": lambda x, u: jnp.maximum(u - 0.1 * (x > 0), KNOTS),
    "a threshold": lambda x, u: jnp.where(x > 0.5, x, 0),
    "a learned threshold": lambda x, u: jnp.where(x > u[0], x, 0).sum(),
    "JumpReLU": lambda x, u: jax.nn.relu(x) * (x > 0.5) + jax.nn.gelu(u, False) * (u > x[0, 0]),
    "another slice": lambda x, u: jnp.where(x[0, :2] > 0, x[0, 2:4], 0),
    "another entry": lambda x, u: jnp.where(x > 0, x[::-1], 0),
    "every pair": lambda x, u: x[0][:, None] * (x[0] > 0),
    "a layer": lambda x, u: jnp.where(x > 0, x @ u.T @ u, 0),
    "a mean": lambda x, u: jnp.where(x.mean() > 0, x, 0),
    "two branches": lambda x, u: lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x),
    "a scaled sign": lambda x, u: jnp.sign(x) * x.std(),
    "a difference": lambda x, u: x - 2 * (x > 0),
    "a rare case": lambda x, u: x + ((x > 0) & (u > 5000)),
    "a normalised mask": lambda x, u: (x > 0) / (x > 0).sum(),
    "renormalised gates": renormalised,
    "a ReLU whose flag is used": lambda x, u: (lambda flag: x * flag + u * flag)(x > 0),
    "a bonus until the end token": until_the_end_token,
    "a masked bonus": masked_bonus,
    "a reset": spikes,
    "a reset by subtraction": soft_reset,
    "an absmax grid": lambda x, u: jnp.round(x / x.max()) * x.max(),
    "a commitment": lambda x, u: (lambda q: jnp.sum(q * u + 0.01 * (q - x) ** 2))(jnp.round(x)),
    "a table": lambda x, u: T[best(x)],
    "another row's scores": lambda x, u: x[:, best(x)],
    "other rows' scores": lambda x, u: x[jnp.arange(3)[::-1], best(x)],
    "the next score": lambda x, u: x[0][best(x[0]) - 1],
    "the largest magnitude": lambda x, u: x[0][best(abs(x[0]))],
    "weighted scores": lambda x, u: rows(x * u, best(x)[:, None]),
    "the best score in its place": lambda x, u: x * one_hot(best(x), N),
    "an equality": lambda x, u: jnp.where(best(x) == 0, 2.0, 0),
    "a target": lambda x, u: optax.softmax_cross_entropy_with_integer_labels(u, best(x)),
    "a one-hot as scores": lambda x, u: softmax(5 * one_hot(best(x), N)),
    "a one-hot beside scores": lambda x, u: softmax(u + one_hot(best(x), N)),
    "a row of biases": lambda x, u: softmax(u + 0.5 * jnp.outer(T, T)[best(x)]),
    "two heads": lambda x, u: softmax(jnp.where(x > 0, u + 1, u[::-1])),
    "a terminal state": lambda x, u: jnp.where(x[:, :1] > 0, -1, u).max(-1),
    "a reward for a row": lambda x, u: (u + 10 * (x[:, :1] > 0)).max(-1),
    "a mean rate": lambda x, u: jnp.exp(u - 3 * (x > 0)).mean(),
    "a rate": lambda x, u: jnp.exp(u - 3 * (x > 0)),
    "a fill that is summed too": lambda x, u: (lambda m: m.max() + m.sum())(
        jnp.where(x > 0, u, -9)
    ),
    "a fill of zero": lambda x, u: jnp.where(x > 0, u, 0).max(),
    "an unrelated straight-through": lambda x, u: one_hot(best(x), N) + u - sg(u),
    "two stopped terms": lambda x, u: one_hot(best(x), N) + x + sg(x),
}


def visit(x, u):
    def step(visited, scores):
        masked = scores - 1e4 * visited
        return visited + one_hot(best(masked), N), softmax(masked) @ T

    return lax.scan(step, jnp.zeros(N), x)[1]


def top_k_filter(x, u):
    return log_softmax(jnp.where(x < lax.top_k(x, 2)[0][:, -1:], -jnp.inf, x))


def masks(size):
    def flags(x):
        return one_hot(best(x), N)

    return {
        "subtracted": lambda x, u: softmax(x - size * flags(x)),
        "of the others": lambda x, u: log_softmax((u + (flags(x) - 1) * size) / 0.7),
        "raised": lambda x, u: softmax(u + size * (x > 0)),
        "where": lambda x, u: jax.nn.logsumexp(jnp.where(flags(x), -size, x), -1),
        "a bias": lambda x, u: (u + jnp.where(x > 0, 0, -size)).max(-1),
        "set": lambda x, u: softmax(x[0].at[best(x[0])].set(-size)),
        "add": lambda x, u: jnp.sort(x.at[jnp.arange(3), best(x)].add(size)),
        "a learned size": lambda x, u: softmax(x - size * u[0, 0] * flags(x)),
        "whole rows": lambda x, u: softmax((u - size * (x[:, :1] > 0)).max(-1)),
        "whole rows of a softmax": lambda x, u: softmax(u - size * (x[:, :1] > 0)),
        "zeroed first": lambda x, u: (lambda m: softmax(u * (1 - m) - size * m))(flags(x)),
        "a shifted branch": lambda x, u: softmax(jnp.where(x > 0, u, u - size)),
        "below the row": lambda x, u: softmax(jnp.where(x > 0, u, u.min(-1)[:, None] - size)),
        "or padding": lambda x, u: softmax(u - size * jnp.maximum(flags(x), sg(u))),
        "and padding": lambda x, u: softmax(u - size * (1 - flags(x) * sg(u))),
        "given neighbours": lambda x, u: softmax(u + size * (sg(u.T @ u)[best(x)] - 1)),
        "known neighbours": lambda x, u: softmax(u - size * (flags(x) @ np.eye(N, k=1))),
        "row temperatures": lambda x, u: softmax((x - size * flags(x)) / jnp.exp(u[:, :1])),
        "capped": lambda x, u: softmax(10 * jnp.tanh(u - size * flags(x))),
        "squashed": lambda x, u: sigmoid(u - size * flags(x)).max(-1),
        "the larger of two": lambda x, u: jnp.maximum(u - size * flags(x), x),
        "logaddexp": lambda x, u: jnp.logaddexp(u - size * flags(x), x),
        "an entropy": lambda x, u: (lambda s: softmax(s) * s)(u - size * flags(x)),
        "segments": lambda x, u: jax.ops.segment_max(u - size * flags(x), np.array([0, 0, 1]), 2),
        "pooled": lambda x, u: lax.reduce_window(
            u - size * flags(x), -jnp.inf, lax.max, (1, 2), (1, 1), "VALID"
        ),
        "by hand": lambda x, u: (lambda w: w / w.sum())(jnp.exp(x - size * flags(x))),
    }


MASKS = {f"{name}, {size}": f for size in (5, 1e9) for name, f in masks(size).items()} | {
    "a logarithm": lambda x, u: softmax(u + jnp.log(x > 0)),
    "softmax's own": lambda x, u: softmax(u, where=x > 0),
    "log_softmax's own": lambda x, u: log_softmax(u, where=x > 0),
    "logsumexp's own": lambda x, u: jax.nn.logsumexp(u, -1, where=x > 0),
    "by hand, in half precision": lambda x, u: (lambda w: w / w.sum())(
        jnp.exp(jnp.where(x > 0, u, -99).astype(jnp.bfloat16))
    ),
    "ours": lambda x, u: rx.sparsemax(x - 1e4 * one_hot(best(x), N)),
    "in a scan": visit,
    "top-k filtering": top_k_filter,
}


def draw(x):
    return jax.random.categorical(KEY, x)


def greedy_baseline(x, u):
    action = draw(x)
    return (T[action] - T[best(x)]) * rows(log_softmax(x), action[:, None])[:, 0]


HAS_GRADIENT = {
    "stopped before": lambda x, u: T[best(sg(x))],
    "stopped after": lambda x, u: x + sg(jnp.round(x) - x),
    "hard first": lambda x, u: one_hot(best(x), N) + softmax(x) - sg(softmax(x)),
    "hard last": lambda x, u: (lambda p: p - sg(p) + one_hot(best(p), N))(softmax(x)),
    "hard between": lambda x, u: one_hot(best(x), N) - sg(softmax(x)) + softmax(x),
    "brackets": lambda x, u: jnp.round(x) - (sg(x) - x),
    "a sum as the soft value": lambda x, u: (lambda y: jnp.round(y) + y - sg(y))(x + u),
    "a gate": lambda x, u: (x > u) + sigmoid(x - u) - sg(sigmoid(x - u)),
    "a slope": lambda x, u: (x > 0) + (x - sg(x)) * (abs(x) < 1) / 2,
    "a factor": lambda x, u: (lambda p: one_hot(best(x), N) * (1 + p - sg(p)))(softmax(x)),
    "a ratio": lambda x, u: (lambda p: one_hot(best(x), N) * p / sg(p))(softmax(x)),
    "a ratio in brackets": lambda x, u: (lambda p: (x > 0) * (p / sg(p)))(sigmoid(x)),
    "a reward by where": lambda x, u: (lambda a: jnp.where(a == 1, log_softmax(x[0])[a], 0))(
        draw(x[0])
    ),
    "a greedy baseline": greedy_baseline,
    "a reward of 0 or 1": lambda x, u: (lambda a: (a == 1) * log_softmax(x[0])[a])(draw(x[0])),
    "a masked policy gradient": lambda x, u: (
        lambda a: (a != 0) * log_softmax(x[0])[a] * T[a] + (a != 0) * u[0][a]
    )(draw(x[0])),
}

CASES = {"continuous": CONTINUOUS, "jumps": JUMPS, "masks": MASKS, "has a gradient": HAS_GRADIENT}


def verdicts(fn):
    report = rx.diagnose(fn, X, U, argnums=(0, 1))
    return {step.verdict for step in report.steps}, report


@pytest.mark.parametrize(("verdict", "name"), [(v, name) for v in CASES for name in CASES[v]])
def test_each_verdict_whatever_else_the_loss_holds(verdict, name):
    fn = CASES[verdict][name]

    def with_decay(x, u):
        return jnp.sin(fn(x, u)).sum() + 1e-6 * jnp.sum(x**2 + u**2) + log_softmax(x).sum()

    assert verdicts(fn)[0] == {verdict}
    found, report = verdicts(with_decay)
    assert found == {verdict}
    assert bool(report.partly_blocked) == (verdict in ("jumps", "masks")) and not report.cut_off


def error(x, u):
    return jnp.sum((x - nearest(x, u)) ** 2)


@pytest.mark.parametrize(
    ("fn", "first"),
    [
        (lambda x, u: error(x - u[best(x @ u.T)], u), "jumps"),
        (lambda x, u: error(jnp.round(x), u), "jumps"),
        (lambda x, u: error(x, (u[:, None] + u)[best(x[:, 0])]), "jumps"),
        (lambda x, u: u[0][jnp.where(x[0] > 0, u[0], jnp.inf).argmin()], "masks"),
    ],
)
def test_a_continuous_choice_does_not_excuse_the_steps_before_it(fn, first):
    assert [step.verdict for step in verdicts(fn)[1].steps] == [first, "continuous"]


def test_steps_are_listed_in_order_with_their_place_and_kind():
    def loss(x, u):
        x = jax.nn.leaky_relu(x)
        return T[best(x)].sum() + rx.gather(T, u, batch_dims=0).sum(), jnp.round(u)

    line = loss.__code__.co_firstlineno
    assert rx.diagnose(loss, X, U, argnums=(0, 1)).steps == [
        (f"test_verdicts.py:{line + 1}", "comparison (>=)", "continuous"),
        (f"test_verdicts.py:{best.__code__.co_firstlineno + 1}", "argmax", "jumps"),
        (f"test_verdicts.py:{line + 2}", "round", "jumps"),
    ]


def test_what_is_only_reported_changes_no_verdict():
    def loss(x, u):
        index = best(x)
        return rows(x, index[:, None]).sum(), jnp.mean(index == 1)

    assert verdicts(loss)[0] == {"continuous"}


@pytest.mark.parametrize(
    ("fn", "jumping"),
    [
        (lambda x, u: jax.nn.logsumexp(u, -1, b=x**2), set()),
        (lambda x, u: jax.nn.logsumexp(u, -1, b=1.0 * (x > 0)), {"comparison (>)"}),
        (
            lambda x, u: (
                lambda a: T[a] + (lambda y: jnp.where(jnp.isfinite(y), y, 0))(log_softmax(x[0])[a])
            )(draw(x[0])),
            {"sampling (jax.random.categorical)"},
        ),
    ],
)
def test_a_guard_is_no_mask_and_no_reward(fn, jumping):
    found, report = verdicts(fn)
    assert "masks" not in found
    assert {step.kind for step in report.steps if step.verdict == "jumps"} == jumping


def sigmoid_by_hand(x):
    return 1 / (1 + jnp.exp(-x))


SET = np.array([4, 0, 2, 2, int(X[0].argmax())])
ALIKE = {
    "isin": (
        lambda x: 1.0 * jnp.isin(best(x), SET),
        lambda x: rx.gather(1.0 * np.isin(np.arange(N), SET), x),
    ),
    "signbit": (lambda x: jnp.copysign(2.0, x) @ T, lambda x: 4 * rx.greater(x, 0) @ T),
    "a sigmoid": (lambda x: (sigmoid_by_hand(x) > 0.5) @ T, lambda x: rx.greater(x, 0) @ T),
    "a sigmoid's odds": (
        lambda x: T[best(jnp.exp(x) / (jnp.exp(x) + 1))],
        lambda x: rx.gather(T, x),
    ),
    "logsumexp": (lambda x: T[best(jnp.exp(x - jax.nn.logsumexp(x)))], lambda x: rx.gather(T, x)),
    "two classes": (lambda x: 1.0 * (softmax(x[:2])[1] > 0.5), lambda x: rx.greater(x[1], x[0])),
}


@pytest.mark.parametrize("name", ALIKE)
def test_another_spelling_has_the_gradient_of_the_explicit_function(name):
    fn, explicit = ALIKE[name]
    found, expected = jax.jit(
        lambda x: (jax.grad(rx.relax(fn, ops="all"))(x), jax.grad(explicit)(x))
    )(X[0])
    assert np.abs(expected).max() > 1e-3
    np.testing.assert_allclose(found, expected, atol=1e-5)
