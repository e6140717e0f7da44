"""Each thing that the transforms know of a jaxpr's insides, and what they do when they don't."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checking import assert_close, cpu_mesh
from jax import lax
from jax.extend import core
from jax.extend.core import primitives
from jax.interpreters import ad
from jax.sharding import AxisType

import jax_relax as rx
from jax_relax._transforms.graph import jaxprs
from jax_relax._transforms.graph.rule import Trait
from jax_relax._transforms.primitives.table import FUNCTIONS, RULES
from jax_relax._transforms.tracing.unfold import unfold

X = np.float32([0.3, 1, -0.5, 2])
UNARY = "trunc", "signbit"


def on_devices(f):
    return jax.shard_map(f, mesh=cpu_mesh(AxisType.Auto), in_specs=jax.P("x"), out_specs=jax.P("x"))


def with_pullback(pullback):
    rule = jax.custom_vjp(lambda x: x)
    rule.defvjp(lambda x: (x, None), lambda _, cotangent: (pullback(cotangent),))
    return rule


def as_a_call(x):
    closed = jax.make_jaxpr(jnp.sin)(x)
    if hasattr(core, "eval_jaxpr_p"):
        return core.eval_jaxpr_p.bind(x, call_jaxpr=closed)
    pytest.skip("This JAX makes such calls only inside its own transformations.")


EXAMPLES = {
    "jit": jax.jit(jnp.sin),
    "call": as_a_call,
    "remat2": jax.checkpoint(jnp.sin),
    "custom_jvp_call": jax.nn.relu,
    "custom_vjp_call": with_pullback(jnp.sin),
    "custom_vmap_call": jax.custom_batching.sequential_vmap(jnp.sin),
    "shard_map": lambda x: on_devices(jnp.sin)(x),
    "cond": lambda x: lax.cond(x[0] > 0, jnp.sin, jnp.cos, x),
    "scan": lambda x: lax.map(jnp.sin, x),
    "while": lambda x: lax.while_loop(jnp.any, jnp.zeros_like, x),
    "argmax": jnp.argmax,
    "argmin": jnp.argmin,
    "sort": jnp.sort,
    "gather": lambda x: x[jnp.array([2, 0])],
    "dynamic_slice": lambda x: lax.dynamic_slice_in_dim(x, x.argmax(), 1),
    "iota": lambda x: jnp.arange(3),
    "concatenate": lambda x: jnp.concatenate([x, x]),
    "broadcast_in_dim": lambda x: x[None],
    "reshape": lambda x: x.reshape(2, 2),
    "rev": jnp.flip,
    "transpose": lambda x: x.reshape(2, 2).T,
    "stack": lambda x: jnp.stack([x, x]),
    "slice": lambda x: lax.slice(x, [1], [3]),
    "split": lambda x: jnp.split(x, 2),
    "unstack": jnp.unstack,
    "top_k": lambda x: lax.top_k(x, 2),
    "approx_top_k": lambda x: lax.approx_max_k(x, 2),
    "dot_general": lambda x: x @ x,
    "scatter": lambda x: x.at[x.argmax()].set(1),
    "scatter-add": lambda x: x.at[x.argmax()].add(1),
    "scatter-sub": lambda x: x.at[x.argmax()].subtract(1),
    "scatter-mul": lambda x: x.at[x.argmax()].multiply(1),
    "scatter-min": lambda x: x.at[x.argmax()].min(1),
    "scatter-max": lambda x: x.at[x.argmax()].max(1),
    **{f"reduce_{name}": getattr(jnp, name) for name in ("sum", "prod", "max", "min")},
    **{f"cum{name}": getattr(lax, f"cum{name}") for name in ("sum", "prod", "max", "min")},
    "reduce_and": jnp.all,
    "reduce_or": jnp.any,
    "reduce_xor": lambda x: lax.reduce_xor(x > 0, (0,)),
    "cumlogsumexp": lax.cumlogsumexp,
    "integer_pow": lambda x: x**3,
    "reduce": lambda x: lax.reduce(x, 0.0, lambda a, b: a + b * b, (0,)),
    "conv_general_dilated": lambda x: jnp.convolve(x, x),
    "reduce_window_sum": lambda x: lax.reduce_window(x, 0.0, lax.add, (2,), (1,), "VALID"),
    "reduce_window_max": lambda x: lax.reduce_window(x, -np.inf, lax.max, (2,), (1,), "VALID"),
    "pad": lambda x: jnp.pad(x, 1),
}


def steps_of(function):
    def within(block):
        for step in block.steps:
            yield step
            for inner in step.blocks:
                yield from within(inner)

    return list(within(unfold(jax.make_jaxpr(lambda x: function(x))(X)).main))


@pytest.mark.quick
@pytest.mark.parametrize("name", EXAMPLES)
def test_each_primitive_has_the_parameters_that_are_read(name):
    steps, rule = steps_of(EXAMPLES[name]), RULES[name]
    assert any(step.rule is rule and tuple(step.params) == rule.params for step in steps)
    assert not any(step.has(Trait.UNKNOWN) for step in steps)


@pytest.mark.quick
def test_each_rule_that_reads_parameters_has_an_example():
    tried = {id(RULES[name]) for name in EXAMPLES}
    assert not [name for name, rule in RULES.items() if rule.params and id(rule) not in tried]


@pytest.mark.quick
def test_the_table_knows_every_primitive_of_the_installed_jax():
    modules = lax, lax.linalg, primitives
    found = {getattr(m, name).name for m in modules for name in dir(m) if name.endswith("_p")}
    assert sorted(found - RULES.keys()) == []


ACTIVATIONS = sorted(jaxprs.ACTIVATIONS)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("helper", "function"),
    [
        ("_interp", lambda x: jnp.interp(x, x, x)),
        ("sinc", jnp.sinc),
        ("hypot", lambda x: jnp.hypot(x, x)),
        *((name, getattr(jax.nn, name)) for name in ACTIVATIONS),
        (jaxprs.CLIP, lambda x: jnp.clip(x, 0, 1)),
        (jaxprs.LOG_SOFTMAX, jax.nn.log_softmax),
        *(
            (name, lambda x, name=name: getattr(jnp, name)(x, 2))
            for name in sorted(jaxprs.DIVISIONS)
        ),
        (jaxprs.BERNOULLI, lambda x: jax.random.bernoulli(jax.random.key(0), x)),
        (jaxprs.POISSON, lambda x: jax.random.poisson(jax.random.key(0), x)),
        *((name, getattr(jnp, name)) for name in UNARY),
        *(
            (name, lambda x, f=name: getattr(jnp, f)(x, x))
            for name in FUNCTIONS
            if name not in UNARY
        ),
    ],
)
def test_each_helper_has_its_name(helper, function):
    assert helper in [step.helper for step in steps_of(function)]


def test_an_equation_knows_its_line_and_can_be_run_again():
    (step,) = steps_of(jax.jit(lambda x: lax.sin(x)))[:1]
    assert step.place.file == jaxprs.file_of(step.params["jaxpr"]) == __file__
    assert_close(step.bind(X)[0], np.sin(X))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.ones(2).at[jnp.array([0, 1, 0, 1])].add(x).at[0].max(x[0]).at[1].min(x[1]),
        lambda x: jnp.ones(2).at[0].subtract(x[0]).at[1].multiply(x[1]),
        lambda x: jnp.linalg.solve(x.reshape(2, 2), x[:2]),
        lambda x: lax.custom_root(lambda y: y - x, x, lambda _, y: y, lambda _, y: y),
    ],
)
def test_what_has_a_derivative_of_its_own_is_live(function):
    assert rx.diagnose(function, X).live == ["x"]


def test_diagnose_names_a_primitive_that_is_an_object():
    (blocker, *_) = rx.diagnose(lambda x: jnp.digitize(x, jnp.arange(3.0)) * 1.0, X).blockers["x"]
    assert blocker.operation == "digitize"


sealed_p = core.Primitive("sealed")
sealed_p.def_impl(lambda x, program: core.jaxpr_as_fun(program)(x)[0])
sealed_p.def_abstract_eval(lambda x, program: program.out_avals[0])
ad.primitive_jvps[sealed_p] = lambda x, t, program: (sealed_p.bind(*x, program=program), t[0].sum())


def sealed(function):
    """A primitive of someone else's, which holds a jaxpr."""
    return lambda x: sealed_p.bind(x, program=jax.make_jaxpr(function)(x))


def pick(x):
    return x[x.argmax()]


def test_an_unknown_primitive_is_never_taken_for_smooth():
    report = rx.diagnose(
        lambda p: sealed(pick)(p[0]) + p[1] + sealed(jnp.sin)(p[2]).round(), [X] * 3
    )
    assert (report.unexamined, report.live, report.cut_off) == (["[0]"], ["[1]"], ["[2]"])
    assert "could not be examined.\n  sealed at test_jaxprs.py" in str(report)


def test_relax_warns_of_a_choice_inside_an_unknown_primitive_and_of_nothing_else_there():
    with pytest.warns(UserWarning, match=r"(?s)sealed at test_jaxprs.*not be examined"):
        jax.eval_shape(jax.grad(rx.relax(sealed(jax.jit(pick)))), X)
    assert_close(rx.relax(lambda x: pick(sealed(jnp.sin)(x)))(jnp.asarray(X)), np.sin(X).max())


def test_a_rule_that_raises_is_reported_with_its_error():
    report = rx.diagnose(with_pullback(lambda cotangent: {}["missing"]), X)
    assert len(report.unexamined) == 1 and not report.live
    assert "KeyError: 'missing'" in " ".join(str(report).split())


@pytest.mark.parametrize(
    ("function", "verdict"),
    [
        (with_pullback(lambda cotangent: cotangent * lax.psum(cotangent, "x")), "live"),
        (with_pullback(lambda cotangent: None), "cut_off"),
        (lambda x: rx.one_hot(x * jnp.arange(3.0)), "live"),
        (lambda x: rx.lookup(x, jnp.ones((3, 1)), score="l2"), "live"),
    ],
)
def test_a_rule_is_examined_under_shard_map(function, verdict):
    assert getattr(rx.diagnose(lambda x: on_devices(function)(x), X), verdict) == ["x"]
    pmapped = jax.pmap(function, "x", devices=jax.devices("cpu"))
    assert getattr(rx.diagnose(lambda x: pmapped(x[:, None]), X), verdict) == ["x"]


new_log_p = core.Primitive("new_log")
new_log_p.def_impl(jnp.log)
new_log_p.def_abstract_eval(lambda x: x)
ad.defjvp(new_log_p, lambda tangent, x: tangent / x)


@pytest.mark.parametrize("log", [jnp.log, new_log_p.bind, lambda p: jnp.log2(p) * np.log(2)])
def test_a_logarithm_of_zero_spoils_nothing_though_its_primitive_is_new(log):
    def pick(s):
        weights = jnp.exp(s) * np.float32([1, 1, 0, 1])
        return jnp.asarray(X)[log(weights / weights.sum()).argmax()]

    expected = jax.grad(lambda s: rx.gather(X, s, where=np.arange(4) != 2))(X)
    assert_close(jax.grad(rx.relax(pick))(jnp.asarray(X)), expected)
    assert rx.diagnose(lambda x: new_log_p.bind(x), X).unexamined == ["x"]
