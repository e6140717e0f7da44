"""The functions and methods that the contract suite runs over.

A method that is given a name in the library joins the suite by that alone.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest

import jax_relax as rx
from jax_relax._methods.names import METHODS as NAMED_METHODS

ROWS, CLASSES, FEATURES = 4, 8, 3
LOGITS = oracles.normal(0, ROWS, CLASSES) / 2
VALUES = oracles.normal(1, ROWS, CLASSES, FEATURES)
KEEP_ALL = np.ones((ROWS, CLASSES), bool)
SOME_MASKED = np.arange(CLASSES) % 4 != np.arange(ROWS)[:, None]
INPUTS = {"logits": LOGITS, "values": VALUES, "temperature": np.float32(0.8)}


@dataclasses.dataclass(frozen=True)
class HeavyTailed(rx.Method):
    """A user's method: it has a learnable field, and its formula is not shift-invariant."""

    sharpness: float = 1.0

    def weights(self, rows):
        mass = jnp.where(rows.scores > -1e3, (1 - self.sharpness * rows.scores.clip(-1e3)) ** -4, 0)
        return mass / mass.sum(axis=-1, keepdims=True)


METHODS = NAMED_METHODS | {
    "entmax1.3": rx.Entmax(1.3),
    "gumbel_sparsemax": rx.Gumbel(rx.Sparsemax()),
    "user": HeavyTailed(),
}

# Each takes logits `[B, N]`, values `[B, N, F]` and options, and returns `[B, ...]`.
FUNCTIONS = {
    "one_hot": lambda x, v, **options: rx.one_hot(x, **options),
    "argmax": lambda x, v, **options: rx.argmax(x, **options),
    "gather": lambda x, v, **options: rx.gather(v, x, batch_dims=1, **options),
    "k_hot": lambda x, v, **options: rx.k_hot(x, 2, **options),
    "gather_top_k": lambda x, v, **options: rx.gather_top_k(v, x, 2, batch_dims=1, **options),
    "argmin": lambda x, v, **options: rx.argmin(-x, **options),
}


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    function: Callable
    method_name: str = "softmax"
    hard: bool = False

    def __str__(self):
        return f"{self.name}-{self.method_name}-{'hard' if self.hard else 'soft'}"

    @property
    def method(self):
        return METHODS[self.method_name]

    def __call__(self, logits, values, **options):
        defaults = {"method": self.method, "hard": self.hard, "key": jax.random.key(0)}
        return self.function(logits, values, **defaults | options)

    def probe(self, logits, values=VALUES, *, temperature=1.0, where=KEEP_ALL):
        """The result and the gradients of a fixed projection of it, by one shared compilation."""
        inputs = {
            "logits": np.asarray(logits, np.float32),
            "values": np.asarray(values, np.float32),
            "temperature": np.float32(temperature),
            "method": jax.tree.map(np.float32, self.method),
        }
        return jax.device_get(_probe(self, inputs, where))


@functools.partial(jax.jit, static_argnums=0)
def _probe(case, inputs, where):
    def run(inputs):
        # A method without fields keeps its fast path only if it is not rebuilt from tracers.
        learned = {} if case.method_name != "entmax15" else {"method": case.method}
        return case(**inputs | learned, where=where)

    result, pullback = jax.vjp(run, inputs)
    return result, pullback(oracles.normal(2, *result.shape))[0]


def _meaningful(name, method_name, hard):
    method = METHODS[method_name]
    return (hard or method.has_soft_value) and (name != "k_hot" or method.supports_k_hot)


def _cases(combinations):
    return [
        Case(f, FUNCTIONS[f], m, hard) for f, m, hard in combinations if _meaningful(f, m, hard)
    ]


def _cases_of(name, function, combinations):
    return [Case(name, function, m, hard) for m, hard in combinations if _meaningful(name, m, hard)]


def _fixed(name, function, *accepted):
    """A function that takes only some of the options."""

    def call(x, v, **options):
        taken = ("where", "forward_mode", *accepted)
        return function(x, v, **{o: options[o] for o in taken if o in options})

    return Case(name, call, "gumbel_softmax" if "key" in accepted else "softmax")


def _lookup(score):
    return lambda x, v, **options: rx.lookup(
        x[:, :FEATURES], v.mean(axis=0), score=score, chunk_size=3, **options
    )


def _entmax_loss(x, v, where=None, **options):
    labels = rx.softmax(v[..., 0], where=where, **options)
    return rx.entmax_loss(x, labels, where=where, **options)


def _log_prob(x, v, **options):
    return rx.gumbel_softmax_log_prob(jax.nn.log_softmax(v[..., 0]), x, **options)


def _take(x, v, where=None, **options):
    return rx.take(v, 3 + 2 * x[:, 0], batch_dims=1, **options)


def _comparisons(x, v, **options):
    """Each of the steps that are made of gates, with a key of its own."""
    keys = jax.random.split(options.pop("key"), 3)
    condition = rx.less_equal(x, v[..., 0], key=keys[0], **options)
    chosen = rx.where(
        condition, v[..., 1], v[..., 2], forward_mode=options.get("forward_mode", False)
    )
    bins = rx.digitize(x, np.asarray([-0.5, 0.25], x.dtype), key=keys[1], **options)
    return jnp.stack([chosen, rx.sign(x, key=keys[2], **options), bins.astype(x.dtype)], axis=-1)


def _masked_first(function):
    """For a function that takes no mask."""
    return lambda x, v, where=True, **o: function(jnp.where(where, x, 0), v, **o)


def _rounding(x, v, *, key, **options):
    step = 0.1 + jnp.square(v[..., 0])
    levels = rx.quantize(x, step, -2, 1, key=key, **options)
    return jnp.stack([levels, rx.round(4 * x, **options)], axis=-1)


def _hard_concrete(x, v, *, key, temperature=1.0, **options):
    gates = rx.hard_concrete(key, x, temperature=temperature, **options)
    return jnp.stack([gates, rx.hard_concrete_l0(x, temperature=temperature)], axis=-1)


def _switch(x, v, where=KEEP_ALL, **options):
    def row(x, v, where):
        return rx.switch(x, [lambda n=n: v[n] for n in range(CLASSES)], where=where, **options)

    return jax.vmap(row)(x, v, where)


def _sort_by(x, v, **options):
    return rx.sort_by(v, x, batch_dims=1, **options)


def _ranks_and_medians(x, v, *, hard, key, **options):
    median = rx.median(x, -1, keepdims=True, hard=hard, **options)
    return median + rx.rank(x, hard=hard, **options).astype(x.dtype)


def _match(x, v, where=True, **options):
    """Each row is a matrix of 2 x 4 pairs."""
    where = jnp.broadcast_to(where, x.shape).reshape(len(x), 2, 4)
    return rx.match(x.reshape(len(x), 2, 4), where=where, **options).reshape(x.shape)


def _gate(x, v, **options):
    return rx.gate(x, **options)


GATES = _cases_of("gate", _gate, itertools.product(METHODS, (True, False)))
SORTS = _cases_of(
    "sort_by",
    _sort_by,
    itertools.product(
        ["softmax", "gumbel_softmax", "entmax15", "perturbed", "user"], (True, False)
    ),
)
ORDER = [
    Case("sort_by", _sort_by, "gumbel_softmax"),
    Case("sort_by", _sort_by, "sparsemax", True),
    Case("ranks", _ranks_and_medians, "softmax", True),
    Case("match", _match, "softmax", True),
]
SOFT_MATCH = Case("match", _match, "gumbel_softmax")
SWITCH = Case("switch", _switch, "gumbel_softmax", True)

SIMPLEX_MAPS = [
    _fixed("softmax", lambda x, v, **o: rx.softmax(x, **o), "temperature"),
    _fixed("sparsemax", lambda x, v, **o: rx.sparsemax(x, **o), "temperature"),
    _fixed("entmax", lambda x, v, **o: rx.entmax(x, **o), "temperature"),
    _fixed("gumbel", lambda x, v, key, **o: rx.gumbel_softmax(key, x, **o), "temperature", "key"),
]

# Every pairing. `argmin` is `argmax` after one negation, so one method serves for it.
SELECTIONS = (
    _cases(itertools.product(list(FUNCTIONS)[:-1], METHODS, (True, False)))
    + _cases(itertools.product(["argmin"], ["softmax"], (True, False)))
    + SIMPLEX_MAPS
)

SOFT_LOOKUP = Case("lookup", _lookup("dot"))

# For checks that compile afresh: every named method, and every function.
_ROTATION = ["gather", "one_hot", "argmax", "k_hot", "gather_top_k", "one_hot", "argmin"]
COVERING = [
    *_cases((f, m, True) for f, m in zip(itertools.cycle(_ROTATION), NAMED_METHODS)),
    *_cases([("k_hot", "entmax1.3", False), ("gather", "user", False)]),
    Case("lookup", _lookup("l2"), "gumbel_softmax", True),
    _fixed("entmax_loss", _entmax_loss),
    _fixed(
        "log_gumbel",
        lambda x, v, key, **o: jnp.exp(rx.log_gumbel_softmax(key, x, **o)),
        "temperature",
        "key",
    ),
    _fixed("log_prob", _log_prob, "temperature"),
    _fixed("take", _take),
    Case("gate", _gate, "reinmax", True),
    Case("comparisons", _comparisons, "entmax15", True),
    _fixed("hard_concrete", _masked_first(_hard_concrete), "temperature", "key"),
    dataclasses.replace(_fixed("rounding", _masked_first(_rounding), "key"), hard=True),
]
assert {case.method_name for case in COVERING} >= set(NAMED_METHODS)


def loss(case, inputs, fixed):
    return jnp.sin(case(**inputs, **fixed)).sum()


@functools.cache
def plain_step(case):
    """Value and gradient under `jit` alone: what every other way of running must agree with."""
    return jax.jit(jax.value_and_grad(functools.partial(loss, case)))


def over(cases):
    """Parametrises a test by `case`, keeping each case on one worker to share its compilations."""
    params = [pytest.param(c, id=str(c), marks=pytest.mark.xdist_group(str(c))) for c in cases]
    return pytest.mark.parametrize("case", params)
