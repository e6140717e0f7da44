"""Our functions and their peers. A peer that is not installed is left out."""

import functools
from importlib.util import find_spec

import jax
import jax.numpy as jnp
from jax import lax

import jax_relax as rx
from benchmarks.timings.timing import Jax, Torch

ON_GPU = jax.default_backend() == "gpu"
WANTED = ["softjax", "entmax", "torch", *(["jax_triton", "adasplash"] if ON_GPU else [])]
INSTALLED = [name for name in WANTED if find_spec(name)]
MISSING = [name for name in WANTED if name not in INSTALLED]
KEY = jax.random.key(1)


def idiom(logits, axis=-1):
    """The straight-through one-hot as it is written by hand, with no guards."""
    soft = jax.nn.softmax(logits, axis)
    hard = jax.nn.one_hot(logits.argmax(axis), logits.shape[axis], dtype=logits.dtype, axis=axis)
    return hard + (soft - lax.stop_gradient(soft))


def sparse_map(alpha):
    """Sparsemax at alpha 2, entmax-1.5 otherwise."""
    peers = {"ours": Jax(functools.partial(rx.entmax, alpha=alpha))}
    if "jax_triton" in INSTALLED:
        peers["ours, fused"] = Jax(
            functools.partial(rx.entmax, alpha=alpha, implementation="fused")
        )
    if "adasplash" in INSTALLED:
        from adasplash.triton_entmax_v2 import triton_entmax

        peers["AdaSplash"] = Torch(functools.partial(triton_entmax, alpha=float(alpha)))
    if alpha == 2:
        import optax

        peers["optax"] = Jax(jax.vmap(optax.projections.projection_simplex))
    if "softjax" in INSTALLED:
        import softjax

        mode, softness = ("c0", 1.0) if alpha == 2 else ("c1", 2.0)
        peers["softjax"] = Jax(
            lambda x: softjax.argmax(x, -1, softness=softness, mode=mode, standardize=False)
        )
    if "entmax" in INSTALLED:
        import entmax

        by_sorting = entmax.sparsemax if alpha == 2 else entmax.entmax15
        peers["entmax sort"] = Torch(by_sorting)
        for k in 16, 128:
            peers[f"entmax k={k}"] = Torch(functools.partial(by_sorting, k=k))
        # 25 halvings reach float32's precision; the default of 50 would flatter us.
        bisect = entmax.sparsemax_bisect if alpha == 2 else entmax.entmax_bisect
        peers["entmax bisection"] = Torch(functools.partial(bisect, n_iter=25))
    return peers


def one_hot(axis=-1):
    return {
        "ours": Jax(functools.partial(rx.one_hot, axis=axis)),
        "idiom": Jax(functools.partial(idiom, axis=axis)),
    }


def k_hot(k, classes):
    """The masks that people write, with softmax's gradient, and no care for ties or NaN."""

    def by_top_k(x):
        return x >= lax.top_k(x, k)[0].min(axis=-1, keepdims=True)

    def by_comparing(x):
        columns = jnp.unstack(x, axis=-1)
        return jnp.stack([sum((b > a).astype(int) for b in columns) < k for a in columns], -1)

    def by_hand(x):
        return (by_comparing if classes <= 4 else by_top_k)(lax.stop_gradient(x)).astype(x.dtype)

    def with_gradient(x):
        soft = jax.nn.softmax(x)
        return by_hand(x) + (soft - lax.stop_gradient(soft))

    ours = functools.partial(rx.k_hot, k=k)
    forward = {"ours": Jax(ours), "by hand": Jax(by_hand)}
    return forward, {"ours": Jax(ours), "by hand": Jax(with_gradient, mass_only=True)}


def gumbel_softmax():
    peers = {
        "ours": Jax(functools.partial(rx.gumbel_softmax, KEY, hard=True)),
        "idiom": Jax(lambda x: idiom(x + jax.random.gumbel(KEY, x.shape, x.dtype)), mass_only=True),
        "ReinMax": Jax(functools.partial(rx.one_hot, method="reinmax", key=KEY), mass_only=True),
    }
    if "torch" in INSTALLED:
        from torch.nn import functional

        hard_sample = functools.partial(functional.gumbel_softmax, hard=True)
        peers["PyTorch"] = Torch(hard_sample, mass_only=True)
    return peers


def gate():
    def by_hand(logits):
        soft = jax.nn.sigmoid(logits)
        return (logits > 0).astype(logits.dtype) + (soft - lax.stop_gradient(soft))

    def two_classes(logits):
        return rx.one_hot(jnp.stack([jnp.zeros_like(logits), logits], axis=-1))[..., 1]

    return {"ours": Jax(rx.gate), "idiom": Jax(by_hand), "two-class one_hot": Jax(two_classes)}


def quantize():
    """To 4 bits. The idiom works in the step's float32, since bfloat16 finds other levels."""

    def by_hand(x, step):
        clipped = jnp.clip(x / step, -8, 7)
        return (step * (clipped + lax.stop_gradient(jnp.round(clipped) - clipped))).astype(x.dtype)

    return {"ours": Jax(lambda x, step: rx.quantize(x, step, -8, 7)), "idiom": Jax(by_hand)}


# Its default first. Its sorting network is slower than the last, and needs 14 GiB for ranks.
SOFTJAX_METHODS = ("neuralsort", "softsort", "fast_soft_sort")


def order(name, length):
    """Each library relaxes in its own way, and the value of `jnp.sort` is a yardstick."""
    peers = {
        "ours": Jax(functools.partial(getattr(rx, name), temperature=1.0)),
        "jnp.sort": Jax(jnp.sort, is_compared=False, forward_only=True),
    }
    if "softjax" in INSTALLED:
        import softjax

        for method in SOFTJAX_METHODS:
            peer = Jax(
                functools.partial(getattr(softjax, name), axis=-1, method=method), is_compared=False
            )
            peers[f"softjax {method}"] = peer if length <= 1024 else None
    return peers


def temperatures(function):
    """The two give different weights, so only their times are compared."""
    return {
        "fixed": Jax(functools.partial(function, temperature=1.0)),
        "auto": Jax(functools.partial(function, temperature="auto"), is_compared=False),
    }


def gather():
    return {
        "ours": Jax(functools.partial(rx.gather, batch_dims=0)),
        "idiom": Jax(lambda values, logits: idiom(logits) @ values),
    }


def lookup(hard):
    def dense(queries, keys, values):
        scores = jnp.matmul(queries, keys.T, precision="highest")
        return rx.gather(values, scores, batch_dims=0, hard=hard)

    return {"ours": Jax(functools.partial(rx.lookup, hard=hard)), "dense": Jax(dense)}


def attention(dense):
    """Causal entmax-1.5 attention. `dense` adds the same by way of the whole matrix of scores."""

    def whole_matrix(query, key, value):
        scores = jnp.einsum("bqhd,bkhd->bhqk", query, key, preferred_element_type="float32")
        earlier = jnp.tri(scores.shape[-1], dtype=bool)
        weights = rx.entmax(scores / query.shape[-1] ** 0.5, where=earlier)
        return jnp.einsum("bhqk,bkhd->bqhd", weights.astype(value.dtype), value)

    ours = functools.partial(rx.dot_product_attention, is_causal=True)
    peers = {"ours": Jax(ours), "dense": Jax(whole_matrix) if dense else None}
    if "jax_triton" in INSTALLED:
        peers["ours, fused"] = Jax(functools.partial(ours, implementation="fused"))
    if "adasplash" in INSTALLED:
        from adasplash import adasplash2

        peers["AdaSplash-2"] = Torch(adasplash2, swap_axes=(1, 2))
    backend = "cudnn" if ON_GPU else "xla"
    softmax = functools.partial(
        jax.nn.dot_product_attention, is_causal=True, implementation=backend
    )
    peers[f"softmax, {backend}"] = Jax(softmax, mass_only=True) if dense or ON_GPU else None
    return peers


def attention_limits():
    limits = {
        "full": {},
        "causal": {"is_causal": True},
        "window of 1,024": {"local_window_size": (1023, 0)},
        "window of 256": {"local_window_size": (255, 0)},
    }
    return {
        name: Jax(functools.partial(rx.dot_product_attention, **options), is_compared=False)
        for name, options in limits.items()
    }


def eager():
    return {
        "ours": Jax(rx.one_hot, jit=False),
        "idiom": Jax(idiom, jit=False),
    }
