"""Calls of every public function and module, to compile for a card or to run on one.

A call's first word is the public name that it covers. Flax is imported only by the modules' calls.
"""

import dataclasses
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jax_relax as rx
from benchmarks.timings.timing import value_and_gradient

DTYPES = ("float32", "bfloat16", "float16")
# Few classes, since the code for a short row grows with its length.
BATCH, QUERIES, CLASSES, WIDTH = 4, 16, 8, 32
ROWS, TOKENS = (QUERIES, CLASSES), (BATCH, QUERIES, WIDTH)


def key():
    return jax.random.key(0)


def normal(seed, shape, dtype):
    return np.random.default_rng(seed).normal(size=shape).astype(jnp.dtype(dtype))


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """A function of float arrays of these shapes."""

    function: Callable
    shapes: list[tuple[int, ...]]
    dtypes: tuple[str, ...] = DTYPES

    def inputs(self, dtype):
        return [normal(seed, shape, dtype) for seed, shape in enumerate(self.shapes)]

    def step(self, *inputs):
        """The float results, and then the gradient of each input."""

        def floats(*inputs):
            leaves = jax.tree.leaves(self.function(*inputs))
            return [x for x in leaves if jnp.issubdtype(x.dtype, jnp.floating)]

        # Distinct entries, or a map onto the simplex would have no gradient.
        cotangents = [
            jnp.cos(jnp.arange(x.size, dtype="float32")).reshape(x.shape).astype(x.dtype)
            for x in jax.eval_shape(floats, *inputs)
        ]
        return value_and_gradient(floats, inputs, cotangents)


@dataclasses.dataclass(frozen=True, eq=False)
class ModuleCall(Call):
    """The first input is the module's parameters, in the shapes that `init(*inputs)` gives."""

    init: Callable = None

    def inputs(self, dtype):
        inputs = super().inputs(dtype)
        leaves, tree = jax.tree.flatten(jax.eval_shape(self.init, *inputs))
        params = [normal(9 + seed, x.shape, dtype) for seed, x in enumerate(leaves)]
        return [tree.unflatten(params), *inputs]


def nnx_call(name, shapes, options):
    def build(*_):
        from flax import nnx

        extra = {"in_features": WIDTH} if name == "TopKRouter" else {}
        extra |= {} if name == "ScalarQuantizer" else {"rngs": nnx.Rngs(0)}
        return nnx.split(getattr(rx.nnx, name)(**options, **extra), nnx.Param, ...)

    def apply(params, *inputs):
        from flax import nnx

        graph, _, others = build()
        module = nnx.merge(graph, params, others, copy=True)
        return module(*inputs), nnx.state(module, nnx.BatchStat)

    return ModuleCall(apply, shapes, init=lambda *_: build()[1])


def linen_call(name, shapes, options):
    options = options | ({} if name == "ScalarQuantizer" else {"deterministic": False})

    def init(*inputs):
        return getattr(rx.linen, name)(**options).init({"params": key(), "sample": key()}, *inputs)

    def apply(params, *inputs):
        variables = init(*inputs) | {"params": params}
        module = getattr(rx.linen, name)(**options)
        return module.apply(variables, *inputs, rngs={"sample": key()}, mutable="batch_stats")

    return ModuleCall(apply, shapes, init=lambda *inputs: init(*inputs).get("params", {}))


def _unary(*names, shape=ROWS):
    return {name: Call(getattr(rx, name), [shape]) for name in names}


def _sampled(function, **options):
    return Call(lambda x: function(x, key=key(), **options), [ROWS])


def _with_key_first(function):
    return Call(lambda x: function(key(), x), [ROWS])


LABELS = np.arange(QUERIES) % CLASSES
MASK = np.arange(CLASSES) < np.arange(QUERIES)[:, None] + 2

CHOICES = {
    **_unary("argmax", "argmin", "one_hot", "softmax", "sparsemax", "entmax"),
    # Each length of row has its own form on a GPU.
    "sparsemax of 100 classes, masked": Call(
        partial(rx.sparsemax, where=np.arange(100) < 90), [(QUERIES, 100)]
    ),
    "entmax of 10,000 classes": Call(rx.entmax, [(2, 10_000)]),
    "one_hot of channels": Call(partial(rx.one_hot, axis=1), [(2, 3, 8, 8)]),
    "sparsemax, auto": Call(partial(rx.sparsemax, temperature="auto"), [ROWS]),
    "one_hot, auto": Call(partial(rx.one_hot, temperature="auto", where=MASK), [ROWS]),
    "k_hot": Call(partial(rx.k_hot, k=3), [ROWS]),
    "gumbel_softmax": _with_key_first(rx.gumbel_softmax),
    "log_gumbel_softmax": _with_key_first(rx.log_gumbel_softmax),
    "gumbel_softmax_log_prob": Call(
        lambda x, logits: rx.gumbel_softmax_log_prob(jax.nn.log_softmax(x), logits), [ROWS, ROWS]
    ),
    "sparsemax_loss": Call(partial(rx.sparsemax_loss, labels=LABELS), [ROWS]),
    "entmax_loss": Call(partial(rx.entmax_loss, labels=LABELS), [ROWS]),
    "switch": Call(lambda s, x: rx.switch(s, [jnp.sin, jnp.square], x), [(2,), ROWS]),
}
METHODS = {
    "Softmax": Call(partial(rx.one_hot, method=rx.Softmax(), hard=False), [ROWS]),
    "Sparsemax": Call(partial(rx.one_hot, method=rx.Sparsemax()), [ROWS]),
    "Entmax": Call(partial(rx.one_hot, method=rx.Entmax(1.3)), [ROWS]),
    "Gumbel": _sampled(rx.one_hot, method=rx.Gumbel()),
    "Categorical": _sampled(rx.one_hot, method=rx.Categorical()),
    "ReinMax": _sampled(rx.one_hot, method=rx.ReinMax()),
    "GumbelRao": _sampled(rx.one_hot, method=rx.GumbelRao(4)),
    "Perturbed": _sampled(rx.one_hot, method=rx.Perturbed(4)),
}
ELEMENTWISE = {
    **_unary("gate", "sign", "round", "floor", "ceil", "hard_concrete_l0"),
    **{
        name: Call(getattr(rx, name), [ROWS, ROWS])
        for name in ("greater", "greater_equal", "less", "less_equal")
    },
    "gate, auto": Call(partial(rx.gate, temperature="auto"), [ROWS]),
    "hard_concrete": _with_key_first(rx.hard_concrete),
    "digitize": Call(lambda x: rx.digitize(x, np.float32([-1, 0, 1])), [ROWS]),
    "quantize": Call(lambda x, step: rx.quantize(x, 0.25 + step**2, -8, 7), [ROWS, (CLASSES,)]),
    "where": Call(lambda c, x, y: rx.where(rx.gate(c), x, y), [ROWS] * 3),
}
ORDER = {
    **_unary("rank", "sort", "permutation_matrix"),
    **_unary("match", shape=(BATCH, 8, 8)),
    "median": Call(partial(rx.median, axis=-1), [ROWS]),
    "quantile": Call(partial(rx.quantile, q=0.3, axis=-1), [ROWS]),
    "through_solver": Call(rx.through_solver(lambda s: s == s.max(-1, keepdims=True)), [ROWS]),
}


def _no_two_neighbours(best, scores):
    def step(totals, score):
        return (totals[1], best(jnp.stack([totals[1], totals[0] + score]))), None

    return jax.lax.scan(step, (0.0, 0.0), scores)[0][1]


LENGTHS, CHAINS = np.int32([16, 9, 8, 12]), [(BATCH, *ROWS), (CLASSES, CLASSES)]
STRUCTURES = {
    "span": Call(partial(rx.span, max_length=3, where=MASK), [ROWS, ROWS]),
    "viterbi": Call(partial(rx.viterbi, lengths=LENGTHS), CHAINS),
    "viterbi, sparsemax": Call(partial(rx.viterbi, method="sparsemax", hard=False), CHAINS),
    "align": Call(partial(rx.align, hard=False, temperature="auto"), [(BATCH, *ROWS)]),
    "align, monotonic in a band": Call(
        partial(rx.align, moves="monotonic", band=2, lengths=(CLASSES, LENGTHS)),
        [(BATCH, CLASSES, QUERIES)],
    ),
    "subset": _sampled(partial(rx.subset, k=3), method="categorical"),
    "dynamic_program": Call(jax.vmap(rx.dynamic_program(_no_two_neighbours)), [ROWS]),
}


def _halved(x):
    return jnp.round(x), lambda cotangent: cotangent / 2


def _prize(key, logits):
    return (jax.random.categorical(key, logits.astype("float32")) % 3 * 1.0).mean()


TRANSFORMS = {
    "custom_gradient": Call(rx.custom_gradient(_halved), [ROWS]),
    "straight_through": Call(rx.straight_through(jnp.sign, jnp.tanh), [ROWS]),
    "relax": Call(rx.relax(lambda t, s: t[s.argmax(-1)]), [(CLASSES, WIDTH), ROWS]),
    "expectation": _with_key_first(rx.expectation(_prize)),
    "kmeans_init": Call(lambda x: rx.kmeans_init(x, iterations=2)(key(), (4, WIDTH)), [TOKENS]),
}

# XLA has an emitter for each shape of product. These are the shapes of a table and its logits.
TABLES = {
    "batched": [(BATCH, CLASSES, WIDTH), (BATCH, *ROWS)],
    "batched matrix-vector": [(BATCH, CLASSES, WIDTH), (BATCH, CLASSES)],
    "matrix-vector": [(CLASSES,), ROWS],
    "one row": [(CLASSES, WIDTH), (CLASSES,)],
}


def _reads(name, function, tables=tuple(TABLES)):
    """One program reads each shape of table, which compiles faster than one for each."""

    def read_each(*arrays):
        pairs = zip(arrays[::2], arrays[1::2], strict=True)
        return [function(table, x, batch_dims=max(table.ndim - 2, 0)) for table, x in pairs]

    return {name: Call(read_each, [shape for table in tables for shape in TABLES[table]])}


def _lookups(name, **options):
    def look_up_each(queries, keys, values):
        look_up = partial(rx.lookup, **options)
        return [
            jax.vmap(look_up)(queries, keys, values),
            look_up(queries[0], keys[0], values[0, :, 0]),
            look_up(queries[0, 0], keys[0], values[0]),
        ]

    return {name: Call(look_up_each, [TOKENS, *[(BATCH, CLASSES, WIDTH)] * 2])}


def _heads(queries):
    return [(2, queries, 4, WIDTH), *[(2, CLASSES, 2, WIDTH)] * 2]


PRODUCTS = {
    **_reads("gather", rx.gather),
    **_reads("gather, soft", partial(rx.gather, hard=False)),
    **_reads("gather, highest precision", partial(rx.gather, precision="highest"), ["batched"]),
    **_reads("gather_top_k", partial(rx.gather_top_k, k=2)),
    **_reads("sort_by", rx.sort_by),
    **_reads("sort_by, sparsemax", partial(rx.sort_by, method="sparsemax"), ["matrix-vector"]),
    **_reads("take", lambda table, x, **options: rx.take(table, x + 4, **options)),
    **_lookups("lookup"),
    **_lookups("lookup, soft and in chunks", hard=False, chunk_size=8),
    **_lookups("lookup, l2", score="l2"),
    "dot_product_attention": Call(
        partial(rx.dot_product_attention, is_causal=True), _heads(CLASSES)
    ),
    "dot_product_attention of one query": Call(
        partial(rx.dot_product_attention, method="softmax"), _heads(1)
    ),
}

LEARNED = {"temperature": 1.0, "learn_temperature": True}
CODES = {"num_codes": CLASSES, "features": WIDTH}
ROUTER = {"num_experts": 8, "k": 2}
# The shapes of each module's inputs, and its options.
LAYERS = {
    "Argmax": ([ROWS], {}),
    "OneHot": ([ROWS], {"method": "gumbel_softmax", **LEARNED}),
    "Gather": (TABLES["batched matrix-vector"], {"batch_dims": 1}),
    "Gate": ([ROWS], LEARNED),
    "HardConcrete": ([TOKENS], {"features": WIDTH}),
    "ScalarQuantizer": ([(QUERIES, 3)], {"levels": (3, 4, 5)}),
    "VectorQuantizer": ([TOKENS], CODES),
    "ResidualQuantizer": ([TOKENS], {"num_quantizers": 2, "decay": 0.9, **CODES}),
    "TopKRouter": ([TOKENS], {"capacity_factor": 1.0, **ROUTER}),
    "attention_fn": ([(2, CLASSES, 2, WIDTH)] * 3, LEARNED),
}
# The two APIs share their arithmetic, so Linen's products take the other shape.
ONE_ROW = {
    "VectorQuantizer": ([(WIDTH,)], CODES),
    "ResidualQuantizer": ([(WIDTH,)], {"num_quantizers": 2, **CODES}),
    "TopKRouter": ([(WIDTH,)], ROUTER),
}
MODULES = {
    **{f"nnx.{name}": nnx_call(name, *layer) for name, layer in LAYERS.items()},
    **{f"linen.{name}": linen_call(name, *layer) for name, layer in (LAYERS | ONE_ROW).items()},
}

CALLS = PRODUCTS | CHOICES | METHODS | ELEMENTWISE | ORDER | STRUCTURES | TRANSFORMS | MODULES


def kernel_calls(implementation):
    """Each kernel at its largest tile, and with each option that changes its code."""
    entmax = partial(rx.entmax, implementation=implementation)
    sparsemax = partial(rx.sparsemax, implementation=implementation)
    attend = partial(rx.dot_product_attention, implementation=implementation)

    def masked_and_learned(x, raw):
        return entmax(x, temperature=1 + raw**2, where=np.arange(x.shape[-1]) % 5 > 0)

    def padded_and_learned(query, key, value, raw):
        options = {"method": "sparsemax", "key_value_seq_lengths": np.int32([150, 77])}
        return attend(query, key, value, temperature=1 + raw**2, **options)

    def heads(width):
        return [(2, 200, 4, width), *[(2, 200, 2, width)] * 2]

    causal, halves = partial(attend, is_causal=True), DTYPES[1:]
    return {
        "sparsemax of 8 classes": Call(sparsemax, [(300, 8)]),
        "dot_product_attention, width 64": Call(causal, heads(64), halves),
        "entmax of 1,000 classes, masked and learned": Call(masked_and_learned, [(9, 1000), ()]),
        "dot_product_attention, width 128": Call(causal, heads(128), halves),
        "dot_product_attention, width 128, padded and learned": Call(
            padded_and_learned, [*heads(128), ()], halves
        ),
        "entmax of channels": Call(partial(entmax, axis=1), [(2, 21, 16, 16)]),
        "entmax of 16,384 classes": Call(entmax, [(4, 16_384)]),
        "sparsemax of 32,768 classes": Call(sparsemax, [(4, 32_768)]),
        "entmax of 50,257 classes, masked and learned": Call(masked_and_learned, [(4, 50_257), ()]),
    }
