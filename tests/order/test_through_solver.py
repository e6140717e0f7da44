"""`through_solver`, against its formulas in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checking import assert_close, assert_follows, cpu_mesh
from jax import lax

import jax_relax as rx

KEY, (SCORES, COTANGENT) = jax.random.key(0), oracles.normal(0, 2, 12)


def best_in_numpy(scores, k=4):
    return np.float32(np.argsort(np.argsort(-np.asarray(scores))) < k)


def by_callback(scores, k=4):
    result = jax.ShapeDtypeStruct(scores.shape, jnp.float32)
    return jax.pure_callback(best_in_numpy, result, scores, k, vmap_method="sequential")


def by_loop(scores, k=4):
    def add_best(chosen):
        return chosen.at[jnp.where(chosen, -jnp.inf, scores).argmax()].set(True)

    return lax.while_loop(lambda c: c.sum() < k, add_best, jnp.zeros_like(scores, bool))


def blackbox(scores, cotangent, step=0.3, k=4):
    """The value, and the gradient with no early end to the search."""
    finite = np.isfinite(scores)
    scores, cotangent = np.float64(scores), np.where(finite, np.float64(cotangent), 0)
    first = step * (np.ptp(scores[finite]) or 1) / np.abs(cotangent).max()
    value = before = best_in_numpy(scores, k)
    gradient = np.zeros(len(scores))
    for length in first * 4.0 ** np.arange(8):
        after = best_in_numpy(scores - length * cotangent, k)
        moved, move = before != after, np.float64(before - after)[before != after]
        if moved.any():
            centred = scores[moved] - scores[moved].mean()
            turned = move - 0.95 * centred * (move @ centred) / (centred @ centred or 1)
            turned *= turned * move > 0
            gradient[moved] += turned * np.linalg.norm(move) / np.linalg.norm(turned) / length
        before = after
    return value, gradient


def argmax(scores):
    return jax.nn.one_hot(scores.argmax(), len(scores))


@pytest.fixture(autouse=True)
def _no_early_end(request, monkeypatch):
    """The formula above is that of a complete search, which the tests named for a default skip."""
    if "default" not in request.node.name:
        monkeypatch.setattr("jax_relax._order.blackbox._NEGLIGIBLE", 0.0)


def with_gradient(fn, scores, cotangent, *args, **keywords):
    value, pullback = jax.vjp(lambda s: fn(s, *args, **keywords), scores)
    return value, pullback(cotangent)[0]


@pytest.mark.parametrize("solve", [by_callback, by_loop])
def test_blackbox_under_each_transform_with_traced_arguments(solve, mapper):
    scores, cotangents = oracles.normal(1, 2, 4, 12)
    fn, counts = rx.through_solver(solve, step=0.8), np.arange(2, 6)
    actual = mapper(lambda *args: with_gradient(fn, *args), scores, cotangents, counts)
    each = [blackbox(s, g, 0.8, k) for s, g, k in zip(scores, cotangents, counts, strict=True)]
    assert np.all(np.any([gradient for _, gradient in each], axis=1))
    assert_close(tuple(actual), tuple(map(np.stack, zip(*each, strict=True))))


@pytest.mark.quick
def test_the_gradient_scales_with_the_loss_and_is_zero_without_one():
    run = jax.jit(lambda g: with_gradient(rx.through_solver(by_loop, step=1), SCORES, g)[1])
    expected = blackbox(SCORES, COTANGENT, 1)[1]
    for scale in 1e-30, 1e-6, 1e30:
        assert_close(np.float64(run(scale * COTANGENT)) / scale, expected)
    assert expected.any() and not np.any(run(0 * COTANGENT))


def test_infinite_zero_and_nan_scores():
    run = jax.jit(lambda s, g: with_gradient(rx.through_solver(by_loop, step=1), s, g))
    masked, pushed = (np.where(np.arange(12) % 5 == 1, -np.inf, x) for x in (SCORES, COTANGENT))
    assert_close(run(masked, pushed), blackbox(masked, pushed, 1))
    gradient = run(0 * SCORES, COTANGENT)[1]
    expected = (np.arange(12) < 4) - best_in_numpy(-COTANGENT)
    assert_close(gradient, expected * np.abs(COTANGENT).max())
    assert np.isnan(run(np.where(np.isinf(masked), np.nan, SCORES), COTANGENT)[0]).all()
    assert np.isnan(run(SCORES, np.where(np.isinf(masked), np.nan, COTANGENT))[1]).all()


def test_imle_is_blackbox_at_perturbed_scores_and_keeps_the_dtype():
    fn = rx.through_solver(by_loop, method="imle", temperature=0.5, step=1)
    noisy = SCORES + 0.5 * np.asarray(jax.random.gumbel(KEY, SCORES.shape))
    assert_close(with_gradient(fn, SCORES, COTANGENT, key=KEY), blackbox(noisy, COTANGENT, 1))
    narrow = with_gradient(fn, jnp.bfloat16(SCORES), jnp.bfloat16(COTANGENT), key=KEY)
    assert [x.dtype for x in narrow] == [jnp.bfloat16] * 2


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_the_default_learns_a_class_from_any_start(scale):
    def loss(scores):
        return jnp.square(rx.through_solver(argmax)(scores) - np.eye(10, dtype="f4")[3]).sum()

    def descend(_, scores):
        return scores - 0.1 * scale**2 * jax.vmap(jax.grad(loss))(scores)

    learned = lax.fori_loop(0, 60, descend, scale * oracles.normal(0, 200, 10))
    assert np.mean(learned.argmax(axis=1) == 3) > 0.95


def test_the_default_gradient_ignores_padding_and_offsets():
    run = jax.jit(lambda s, g: with_gradient(rx.through_solver(argmax), s, g)[1])
    for real in [-1, -1.125], [0, 0], [3, 0]:
        for cotangent in np.float32([[1, 0, 0, 0], [5, 1, -20, 3], [0, 1, -1, -1]]):
            expected = run(np.float32([*real, -np.inf, -np.inf]), cotangent)
            assert (expected[0] > 0.1) == (cotangent[0] > cotangent[1])
            for fill in -1e6, -1e9, np.finfo(np.float32).min:
                assert_close(run(np.float32([*real, fill, fill]), cotangent), expected, 1e-4)
            for offset in -(2.0**20), 100, 2.0**20:
                assert_close(
                    run(np.float32([*real, -np.inf, -np.inf]) + offset, cotangent), expected
                )


def test_mild_padding_beside_wide_scores_does_not_weaken_the_default_gradient():
    run = jax.jit(lambda s: with_gradient(rx.through_solver(argmax), s, np.eye(4)[0])[1])
    for real in [5, 0, -np.inf], [30, 10, 0]:
        scores = np.float32([*real, -np.inf])
        assert_close(run(np.maximum(scores, -1e4)), run(scores))


def test_the_default_shift_grows_until_the_solution_changes():
    positive = rx.through_solver(lambda scores: scores > 0)
    gradient = with_gradient(positive, np.float32([-100, -100.01]), np.float32([-1, 1]))[1]
    assert -1 / 100 < gradient[0] < -1 / 400 and gradient[1] == 0


def test_an_offset_changes_samples_only_if_it_changes_the_solution():
    @jax.jit
    def samples(scores, may_choose_none):
        def solve(scores):
            return jnp.where(may_choose_none & (scores < 0), 0, argmax(scores))

        fn = rx.through_solver(solve, method="imle", temperature=4.0)
        return jax.vmap(lambda key: fn(scores, key=key))(jax.random.split(KEY, 2000))

    scores = np.float32([0, -8, 0])
    expected = samples(scores, False)
    assert_follows(expected.sum(axis=0), oracles.softmax(scores / 4))
    assert_close(samples(scores + 2.0**26, True), expected, 0)
    assert not np.any(samples(scores - 2.0**26, True))


def test_scores_may_be_a_pytree():
    def as_tree(x):
        return {"nodes": x[:4].astype(jnp.bfloat16), "edges": x[4:].reshape(2, 4)}

    def solve(tree):
        return as_tree(by_loop(jnp.concatenate([tree["nodes"], tree["edges"].ravel()])))

    scores, cotangent = (np.float32(jnp.bfloat16(x)) for x in (SCORES, COTANGENT))
    run = jax.jit(lambda *args: with_gradient(rx.through_solver(solve), *map(as_tree, args)))
    value, gradient = run(scores, cotangent)
    assert value["nodes"].dtype == gradient["nodes"].dtype == jnp.bfloat16
    assert all(leaf.any() for leaf in gradient.values())
    assert_close((value, gradient), tuple(map(as_tree, blackbox(scores, cotangent))))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_only_the_scores_may_be_differentiated(wrap):
    def as_argument(scores, bonus):
        return rx.through_solver(lambda s, b: argmax(s + b))(scores, bonus) @ COTANGENT

    def closed_over(scores, bonus):
        return rx.through_solver(lambda s: argmax(s + bonus))(scores) @ COTANGENT

    for loss in as_argument, closed_over:
        with pytest.raises(TypeError, match="Put it among the scores"):
            jax.grad(wrap(loss), (0, 1))(SCORES, SCORES)
        with pytest.raises(TypeError, match="Put it among the scores"):
            jax.grad(wrap(loss), 1)(SCORES, 1.0)
    assert jax.grad(wrap(lambda s: closed_over(s, lax.stop_gradient(s))))(SCORES).any()


@pytest.mark.optimised
@pytest.mark.parametrize("hard", [False, True])
def test_gumbel_perturbed_argmax_tends_to_softmax(hard):
    scores, cotangent = np.float32([0.3, 1, -0.5, -np.inf]), np.float32([1, 0, -1, 5])

    def perturbed(scores, temperature):
        method = rx.Perturbed(100_000, "gumbel")
        fn = rx.through_solver(by_loop, method=method, temperature=temperature, hard=hard)
        return fn(scores, 1, key=KEY)

    value, pullback = jax.vjp(perturbed, scores, 2.0)
    p = oracles.softmax(scores / 2)
    gradient = p * (cotangent - p @ cotangent) / 2
    assert_close(value, [0, 1, 0, 0] if hard else p, 5e-3)
    assert_close(pullback(cotangent), (gradient, -gradient[:3] @ scores[:3] / 2), 5e-3)


@pytest.mark.parametrize("method", ["imle", rx.Perturbed(3)], ids=str)
def test_shared_scores_under_shard_map_scan_and_checkpoint(method):
    def loss(scores, bonus, seed):
        fn = rx.through_solver(lambda s: by_loop(s + bonus), method=method, step=1)
        return jnp.sin(fn(scores, key=jax.random.key(seed)) + bonus).sum()

    bonuses, seeds = oracles.normal(2, 4, 12), np.arange(4)

    @jax.shard_map(
        mesh=cpu_mesh(jax.sharding.AxisType.Auto),
        in_specs=(jax.P(), jax.P("x"), jax.P("x")),
        out_specs=jax.P(),
    )
    def sharded(scores, bonuses, seeds):
        return lax.psum(loss(scores, bonuses[0], seeds[0]), "x")

    def scanned(scores, *each):
        return lax.map(jax.checkpoint(lambda row: loss(scores, *row)), each).sum()

    def vmapped(scores, *each):
        return jax.vmap(loss, (None, 0, 0))(scores, *each).sum()

    results = [
        jax.jit(jax.value_and_grad(f))(SCORES, bonuses, seeds) for f in (sharded, scanned, vmapped)
    ]
    assert np.any(results[0][1])
    assert_close(results[1:], results[:1] * 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rx.through_solver(SCORES), "solve must be a function"),
        (lambda: rx.through_solver(by_loop, method="softmax"), "method must be 'blackbox'"),
        (lambda: rx.through_solver(by_loop, hard=False), "no soft value"),
        (lambda: rx.through_solver(by_loop, temperature="auto"), "must be a number, got 'auto'"),
        (lambda: rx.through_solver(by_loop, step=0), "step must be one positive"),
        (lambda: rx.through_solver(by_loop, method="imle")(SCORES), "needs a key"),
        (lambda: rx.through_solver(jnp.argmax)(SCORES), r"scores' shape \(12,\)"),
        (lambda: rx.through_solver(lambda s: s[0])((SCORES, SCORES)), "scores' structure"),
        (lambda: rx.through_solver(by_loop)({}), "scores must be an array"),
        (lambda: jax.jacfwd(rx.through_solver(by_loop))(SCORES), "custom_vjp"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
