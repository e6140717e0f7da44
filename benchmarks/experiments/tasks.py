"""Small models that train through a discrete choice, for `training.py`.

A task has `init(key)`, its `examples`, `loss(params, example, key, chooser)` for one of them, and
`score(params, key)`. The loss returns the log-probability of its choices too.
"""

import dataclasses
import itertools

import common
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_relax as rx


@dataclasses.dataclass(frozen=True)
class Relaxed:
    """Choices with a method's gradient, which leaves nothing to the score function."""

    method: rx.Method
    temperature: float = 1.0

    def one_hot(self, logits, key):
        return rx.one_hot(logits, key=key, **vars(self)), 0.0

    def k_hot(self, logits, k, key):
        if self.method.supports_k_hot:
            return rx.k_hot(logits, k, key=key, **vars(self)), 0.0
        return rx.gather_top_k(jnp.eye(len(logits)), logits, k, key=key, **vars(self)).sum(0), 0.0


@dataclasses.dataclass(frozen=True)
class ExactSubset:
    """A subset drawn as a whole, with the gradient of its marginals."""

    temperature: float

    def k_hot(self, logits, k, key):
        return rx.subset(logits, k, method="categorical", key=key, **vars(self)).choice, 0.0


class Sampled:
    """Plain samples, and their log-probability."""

    def one_hot(self, logits, key):
        sample = jax.nn.one_hot(jax.random.categorical(key, logits), logits.shape[-1])
        return sample, jnp.sum(jax.nn.log_softmax(logits), where=sample > 0)

    def k_hot(self, logits, k, key):
        def draw(taken, key):
            sample, log_probability = self.one_hot(jnp.where(taken, -jnp.inf, logits), key)
            return taken + sample, log_probability

        taken, each = jax.lax.scan(draw, jnp.zeros_like(logits), jax.random.split(key, k))
        return taken, each.sum()


BEST = Relaxed(rx.Softmax())


def mean_over(examples, key, function):
    """The mean of `function(example, key)`, with a key for each example."""
    keys = jax.random.split(key, len(jax.tree.leaves(examples)[0]))
    return jax.vmap(function)(examples, keys).mean()


class Vae:
    """Four latents of 8 classes for the binarised digits. The held-out negative ELBO."""

    steps, learning_rate, decimals = 1000, 3e-3, 1

    def __init__(self):
        self.examples, self.held_out = (np.float32(images > 0.5) for images, _ in common.digits())

    def init(self, key):
        first, second = jax.random.split(key)
        encoder = common.init_mlp(first, 64, 64, 32, gain=2)
        return encoder, common.init_mlp(second, 32, 64, 64, gain=2)

    def loss(self, params, image, key, chooser):
        encoder, decoder = params
        logits = common.mlp(encoder, image).reshape(4, 8)
        code, log_probability = chooser.one_hot(logits, key)
        error = optax.sigmoid_binary_cross_entropy(common.mlp(decoder, code.ravel()), image).sum()
        log_posterior = jax.nn.log_softmax(logits)
        divergence = jnp.sum(jnp.exp(log_posterior) * (log_posterior + np.log(8)))
        return error + divergence, log_probability

    def score(self, params, key):
        images = np.tile(self.held_out, (10, 1))
        return mean_over(images, key, lambda *args: self.loss(params, *args, Sampled())[0])


class Quantiser:
    """Each digit as four of 16 learned codes. The held-out error over a pixel's variance."""

    steps, learning_rate, decimals = 1000, 3e-3, 2

    def __init__(self):
        (self.examples, _), (self.held_out, _) = common.digits()

    def init(self, key):
        first, second, third = jax.random.split(key, 3)
        codebook = jax.random.normal(second, (16, 4)) / 2
        return common.init_mlp(first, 64, 64, 16), codebook, common.init_mlp(third, 16, 64, 64)

    def loss(self, params, image, key, chooser):
        encoder, codebook, decoder = params
        vectors = common.mlp(encoder, image).reshape(4, 4)
        codes, log_probability = chooser.one_hot(
            2 * vectors @ codebook.T - jnp.sum(codebook**2, axis=-1), key
        )
        decoded = common.mlp(decoder, (codes @ codebook).ravel())
        return jnp.mean((decoded - image) ** 2), log_probability

    def score(self, params, key):
        error = mean_over(self.held_out, key, lambda *args: self.loss(params, *args, BEST)[0])
        return error / self.held_out.var(axis=0).mean()


class Game:
    """A recurrent sender names one of 512 objects in 4 symbols of 8, each fed back to it.

    An object has three attributes of 8 values. The share of objects that the receiver gets wholly
    right, from the likeliest symbols.
    """

    steps, learning_rate, decimals = 1000, 3e-3, 2
    examples = np.eye(8, dtype=np.float32)[list(itertools.product(range(8), repeat=3))]

    def init(self, key):
        sizes = {"see": (24, 32), "step": (40, 32), "say": (32, 8), "guess": (32, 64, 24)}
        keys = dict(zip(sizes, jax.random.split(key, len(sizes)), strict=True))
        return {name: common.init_mlp(keys[name], *sizes[name]) for name in sizes}

    def play(self, params, attributes, key, chooser):
        def speak(state, key):
            symbol, log_probability = chooser.one_hot(common.mlp(params["say"], state), key)
            state = jnp.tanh(common.mlp(params["step"], jnp.concatenate([state, symbol])))
            return state, (symbol, log_probability)

        state = jnp.tanh(common.mlp(params["see"], attributes.ravel()))
        message, each = jax.lax.scan(speak, state, jax.random.split(key, 4))[1]
        return common.mlp(params["guess"], message.ravel()).reshape(3, 8), each.sum()

    def loss(self, params, attributes, key, chooser):
        guess, log_probability = self.play(params, attributes, key, chooser)
        return optax.softmax_cross_entropy(guess, attributes).sum(), log_probability

    def score(self, params, key):
        def is_right(attributes, key):
            guess, _ = self.play(params, attributes, key, BEST)
            return jnp.all(guess.argmax(axis=-1) == attributes.argmax(axis=-1))

        return mean_over(self.examples, key, is_right)


class Subset:
    """The 6 of 64 pixels from which to classify the digits. Held-out accuracy, from the best 6."""

    steps, learning_rate, decimals = 1000, 1e-2, 2

    def __init__(self):
        self.examples, self.held_out = common.digits()

    def init(self, key):
        first, second = jax.random.split(key)
        return 0.01 * jax.random.normal(first, (64,)), common.init_mlp(second, 64, 32, 10, gain=2)

    def classify(self, params, image, key, chooser):
        logits, classifier = params
        mask, log_probability = chooser.k_hot(logits, 6, key)
        return common.mlp(classifier, mask * image), log_probability

    def loss(self, params, example, key, chooser):
        image, label = example
        logits, log_probability = self.classify(params, image, key, chooser)
        return common.cross_entropy(logits, label), log_probability

    def score(self, params, key):
        images, labels = self.held_out
        return jnp.mean(self.classify(params, images, key, BEST)[0].argmax(axis=-1) == labels)
