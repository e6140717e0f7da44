"""One way to call a module of either API, and a sample of each module with its reference."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from oracles import normal

import jax_relax as rx
import jax_relax.linen
import jax_relax.nnx

FEATURES = 4


def build(api, name, **options):
    if api == "linen":
        return getattr(rx.linen, name)(**options)
    if name == "TopKRouter":
        options = {"in_features": FEATURES, **options}
    return getattr(rx.nnx, name)(**{"rngs": nnx.Rngs(params=0), **options})


def apply(module, params, *inputs, key=None, **keywords):
    """Calls the module with these parameters and, if one is given, with exactly this key."""
    if isinstance(module, nnx.Module):
        module = nnx.clone(module)
        nnx.update(module, params)
        return module(*inputs, **keywords, **({} if key is None else {"rngs": key}))
    return module.apply(
        {"params": params}, *inputs, **keywords, **({} if key is None else {"rng": key})
    )


def initial_params(module, *inputs, **keywords):
    if isinstance(module, nnx.Module):
        return nnx.to_pure_dict(nnx.state(module, nnx.Param))
    return module.init(jax.random.key(0), *inputs, **keywords).get("params", {})


def probe(outputs):
    """A nonlinear scalar to which every float output contributes."""
    leaves = [x for x in jax.tree.leaves(outputs) if jnp.issubdtype(x.dtype, jnp.floating)]
    return sum(jnp.sum(jnp.sin(x + normal(9, x.size).reshape(x.shape))) for x in leaves)


def with_gradients(f, *args):
    """`f(*args)`, and the gradient of `probe` of it for each argument, in one compiled call."""

    def scored(args):
        outputs = f(*args)
        return probe(outputs), outputs

    gradients, outputs = jax.jit(jax.grad(scored, has_aux=True))(args)
    return outputs, gradients


def temperature_of(params):
    return 0.01 + jnp.log1p(jnp.exp(params["raw_temperature"]))


def quantize(codebook, x, **options):
    """The quantiser's four results, from a dense table of distances."""
    scores = -jnp.sum(jnp.square(x[..., None, :] - codebook), axis=-1)
    codes, fixed = scores.argmax(axis=-1), jax.lax.stop_gradient
    chosen = codebook[codes]
    shares = jnp.bincount(codes.ravel(), length=len(codebook)) / codes.size
    return rx.nnx.QuantizerOutput(
        quantized=rx.gather(codebook, scores, batch_dims=0, **options),
        codes=codes,
        loss=jnp.mean((fixed(x) - chosen) ** 2) + 0.25 * jnp.mean((x - fixed(chosen)) ** 2),
        perplexity=1 / jnp.prod(shares**shares),
    )


def route(kernel, x, k, gate="top_k", temperature=1.0, **options):
    """The router's four results for a matrix of tokens, from `lax.top_k`."""
    logits = x @ kernel
    top, indices = jax.lax.top_k(logits, k)
    rows, num_experts = jnp.arange(len(x))[:, None], kernel.shape[1]
    if gate == "top_k":
        weights = jnp.zeros_like(logits).at[rows, indices].set(jax.nn.softmax(top / temperature))
    else:
        weights = rx.k_hot(logits, k, temperature=temperature, **options)
    shares = jnp.bincount(indices.ravel(), length=num_experts) / indices.size
    loss = num_experts * shares @ jax.nn.softmax(logits).mean(axis=0)
    return rx.nnx.RouterOutput(
        indices=indices, gates=weights[rows, indices], weights=weights, loss=loss
    )


def attend(query, key, value, **options):
    scores = jnp.einsum("...qhd,...khd->...hqk", query, key) / np.sqrt(query.shape[-1])
    return jnp.einsum("...hqk,...khd->...qhd", rx.one_hot(scores, **options), value)


@dataclasses.dataclass
class Sample:
    """A module with a learned temperature, its parameters, and what it must compute."""

    name: str
    options: dict
    shapes: list[tuple[int, ...]]
    reference: Callable
    weights: dict = dataclasses.field(default_factory=dict)

    @property
    def arguments(self):
        return {"learn_temperature": True, **self.options}

    @property
    def params(self):
        return jax.tree.map(jnp.asarray, {"raw_temperature": np.float32(-0.5), **self.weights})

    def inputs(self, *batch):
        return [normal(seed, *batch, *shape) for seed, shape in enumerate(self.shapes)]

    def expected(self, params, *inputs):
        weights = [params[name] for name in self.weights]
        return self.reference(*weights, *inputs, temperature=temperature_of(params))


SAMPLES = {
    sample.name: sample
    for sample in [
        Sample("OneHot", {"axis": 0}, [(5, 3)], lambda x, **o: rx.one_hot(x, axis=0, **o)),
        Sample(
            "Argmax",
            {"axis": 0, "keepdims": True, "hard": False},
            [(5, 3)],
            lambda x, **o: rx.argmax(x, 0, keepdims=True, hard=False, **o),
        ),
        Sample(
            "Gather",
            {"batch_dims": 1},
            [(3, 3, 2), (3, 3)],
            lambda values, x, **o: rx.gather(values, x, batch_dims=1, **o),
        ),
        Sample(
            "VectorQuantizer",
            {"num_codes": 5, "features": FEATURES},
            [(8, FEATURES)],
            quantize,
            {"codebook": normal(5, 5, FEATURES)},
        ),
        Sample(
            "TopKRouter",
            {"num_experts": 5, "k": 2},
            [(8, FEATURES)],
            lambda kernel, x, **o: route(kernel, x, 2, **o),
            {"kernel": normal(6, FEATURES, 5)},
        ),
        Sample(
            "attention_fn",
            {},
            [(4, 3, 2, 4), (4, 5, 2, 4), (4, 5, 2, 3)],
            lambda *inputs, **o: attend(*inputs, hard=False, **o),
        ),
    ]
}
