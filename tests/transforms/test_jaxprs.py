"""Each thing that the transforms know of a jaxpr's insides, and what they do when they don't."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checking import assert_close, cpu_mesh
from jax import lax
from jax.extend import core
from jax.interpreters import ad
from jax.sharding import AxisType

import jax_relax as rx
from jax_relax._transforms.tracing import jaxprs
from jax_relax._transforms.tracing.graph import Program

X = np.float32([0.3, 1, -0.5, 2])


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
    "checkpoint": jax.checkpoint(jnp.sin),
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
}


def steps_of(function):
    def within(block):
        for step in block.steps:
            yield step
            for inner in step.blocks:
                yield from within(inner)

    return list(within(Program(jax.make_jaxpr(lambda x: function(x))(X)).main))


@pytest.mark.quick
@pytest.mark.parametrize("name", jaxprs.PARAMS)
def test_each_primitive_has_the_parameters_that_are_read(name):
    found = [tuple(step.params) for step in steps_of(EXAMPLES[name]) if step.name == name]
    assert found and found[0] == jaxprs.PARAMS[name]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("helper", "function"),
    [
        (jaxprs.ONE_HOT, lambda x: jax.nn.one_hot(x.argmax(), 4)),
        (jaxprs.WHERE, lambda x: jnp.where(x > 0, x, 0)),
        *(
            (name, lambda x, name=name: getattr(jnp, name)(x, 2))
            for name in sorted(jaxprs.DIVISIONS)
        ),
        (jaxprs.BERNOULLI, lambda x: jax.random.bernoulli(jax.random.key(0), x)),
        (jaxprs.HEAVISIDE, lambda x: jnp.heaviside(x, 0.5)),
        (jaxprs.DIGITIZE, lambda x: jnp.digitize(x, x)),
        (jaxprs.SEARCHSORTED, lambda x: jnp.searchsorted(x, x)),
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
