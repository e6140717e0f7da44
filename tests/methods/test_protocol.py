import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checking import assert_close, assert_follows
from contract_cases import LOGITS, METHODS, SOME_MASKED

import jax_relax as rx


def test_different_methods_never_share_a_pytree_structure():
    """If they did, a jit cache could run one in place of the other."""
    methods = [m for name, m in METHODS.items() if name != "entmax15"]
    for a, b in itertools.combinations([*methods, rx.GumbelRao(3)], 2):
        assert jax.tree.structure(a) != jax.tree.structure(b)


@pytest.mark.quick
def test_a_method_is_a_pytree_of_its_learnable_fields():
    paths = jax.tree.leaves_with_path((rx.Gumbel(rx.Entmax(1.2)), rx.Perturbed(5)))
    assert [(jax.tree_util.keystr(path), leaf) for path, leaf in paths] == [("[0].base.alpha", 1.2)]
    assert jax.tree.map(lambda x: 2 * x, rx.Gumbel(rx.Entmax(1.0))) == rx.Gumbel(rx.Entmax(2.0))


def test_without_noise_is_deterministic():
    assert not any(method.without_noise().needs_key for method in METHODS.values())
    assert rx.Gumbel(rx.Entmax(1.2)).without_noise() == rx.Entmax(1.2)


@dataclasses.dataclass(frozen=True)
class Explore(rx.Method):
    """Picks uniformly at random among the unmasked classes with probability `epsilon`."""

    epsilon: float = 0.3
    needs_key = True

    def __post_init__(self):
        assert self.epsilon > 0

    def choose(self, rows):
        return jax.random.categorical(rows.key, jnp.log(self._mix(rows, rows.scores == 0)))[
            ..., None
        ]

    def weights(self, rows):
        return self._mix(rows, rx.Softmax().weights(rows))

    def _mix(self, rows, greedy):
        uniform = jax.nn.softmax(jnp.where(rows.logits > -jnp.inf, 0.0, -jnp.inf))
        return (1 - self.epsilon) * greedy + self.epsilon * uniform


def test_a_users_sampler_with_a_learned_field():
    logits = np.tile(np.float32([0, 9, -np.inf]), (5000, 1))

    def frequencies(method):
        return rx.one_hot(logits, method=method, key=jax.random.key(0)).mean(axis=0)

    assert_follows(5000 * frequencies(Explore()), [0.15, 0.85, 0])
    assert_close(jax.grad(lambda method: frequencies(method)[1])(Explore()).epsilon, -0.5, 1e-3)


@dataclasses.dataclass(frozen=True)
class Flatter(rx.Softmax):
    def weights(self, rows):
        return super().weights(dataclasses.replace(rows, temperature=2 * rows.temperature))


@dataclasses.dataclass(frozen=True)
class LastClass(rx.Sparsemax):
    def choose(self, rows):
        return jnp.full(rows.pivot.shape, rows.logits.shape[-1] - 1)


@dataclasses.dataclass(frozen=True)
class Tilted(rx.Gumbel):
    def logit_noise(self, rows):
        return jnp.broadcast_to(jnp.arange(3.0), rows.logits.shape)

    def weights(self, rows):
        return Flatter().weights(rows)


@pytest.mark.parametrize("axis", [0, -1])
def test_a_subclass_of_a_built_in_method_keeps_its_own_hooks(axis):
    logits = oracles.normal(0, 3, 3)

    def run(method, hard=False):
        laid_out = np.moveaxis(logits, -1, axis)
        result = rx.one_hot(laid_out, axis=axis, method=method, hard=hard, key=jax.random.key(0))
        return np.moveaxis(result, axis, -1)

    assert_close(run(Flatter()), oracles.softmax(logits / 2))
    assert_close(run(LastClass(), hard=True), np.eye(3)[[2, 2, 2]], 0)
    assert_close(run(LastClass()), oracles.sparsemax(logits))
    assert_close(run(Tilted()), oracles.softmax((logits + np.arange(3)) / 2))


@pytest.mark.parametrize("alpha", [1, 1.3, 1.5, 2])
def test_a_subclass_of_entmax_keeps_its_own_hooks(alpha):
    @dataclasses.dataclass(frozen=True)
    class Even(rx.Entmax):
        def weights(self, rows):
            return jnp.full_like(rows.scores, 0.5)

    assert_close(rx.one_hot(np.float32([0, 1]), method=Even(alpha), hard=False), [0.5, 0.5])


def test_a_checked_entmax_may_be_given_a_steep_alpha():
    assert dataclasses.replace(rx.Entmax(1.3).checked(), alpha=3).checked() == rx.Entmax(3)


def test_a_closed_form_does_not_skip_a_subclasses_is_valid():
    @dataclasses.dataclass(frozen=True)
    class Limited(rx.Softmax):
        limit: float

        def is_valid(self):
            return self.limit > 0

    gates = rx.gate(np.zeros(2), method=Limited(np.float32([1, -1])), hard=False)
    np.testing.assert_array_equal(gates, [0.5, np.nan])


def test_choose_sees_the_kth_largest_logit_as_its_pivot():
    @dataclasses.dataclass(frozen=True)
    class AtPivot(rx.Softmax):
        def choose(self, rows):
            return jnp.argmax(rows.scores == 0, axis=-1, keepdims=True)

        def weights(self, rows):
            return 2 * rows.one_hot

    assert_close(rx.k_hot(np.float32([0, 1, 2]), 2, method=AtPivot(), hard=False), [0, 2, 0])


@dataclasses.dataclass(frozen=True)
class Wrapper(rx.Method):
    """Runs a built-in method through its public hooks alone."""

    inner: rx.Method
    needs_key = True

    def logit_noise(self, rows):
        return self.inner.logit_noise(rows)

    def choose(self, rows):
        return self.inner.choose(rows)

    def weights(self, rows):
        return self.inner.weights(rows)


@pytest.mark.parametrize("name", METHODS)
def test_the_hooks_of_a_built_in_method_do_what_it_does(name):
    def step(method):
        def loss(logits, temperature):
            options = {"method": method, "temperature": temperature, "key": jax.random.key(0)}
            return jnp.sin(rx.one_hot(logits, where=SOME_MASKED, **options) + LOGITS).sum()

        return jax.jit(jax.value_and_grad(loss, (0, 1)))(LOGITS, 0.7)

    assert_close(step(Wrapper(METHODS[name])), step(METHODS[name]))
