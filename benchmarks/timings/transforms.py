"""Times `relax` and `expectation` against the same written by hand, and `diagnose`.

Run `python -m benchmarks.timings.transforms` on a quiet machine.
"""

import functools
import statistics
import time

import binary_vae
import common
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pointer_decoder

import jax_relax as rx

BATCH_SIZES = (64, 1024)
ROUNDS, SECONDS_PER_ROUND = 15, 0.05


class Transformer(nn.Module):
    """A decoder of the size of GPT-2 small, and its loss."""

    layers: int = 12
    width: int = 768

    @nn.compact
    def __call__(self, tokens):
        embed, mask = nn.Embed(50257, self.width), nn.make_causal_mask(tokens)
        x = embed(tokens) + nn.Embed(tokens.shape[1], self.width)(jnp.arange(tokens.shape[1]))
        for _ in range(self.layers):
            attention = nn.MultiHeadAttention(12, dropout_rate=0.1, deterministic=False)
            x += attention(nn.LayerNorm()(x), mask=mask)
            x += nn.Dense(self.width)(nn.gelu(nn.Dense(4 * self.width)(nn.LayerNorm()(x))))
        logits = embed.attend(nn.LayerNorm()(x))
        return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:]).mean()


def rows(table, indices):
    return jnp.take_along_axis(table, indices, axis=-1)


def crop(x, image):
    corner = jnp.unravel_index(x[:256].argmax(), (16, 16))
    return jax.lax.dynamic_slice(image.reshape(32, 32), corner, (8, 8))


def crop_by_hand(x, image):
    def window(index):
        return jax.lax.dynamic_slice(image.reshape(32, 32), divmod(index, 16), (8, 8))

    return rx.gather(jax.vmap(window)(jnp.arange(256)), x[:256])


def sampled_gate(x):
    return rx.gate(x, method="categorical", key=jax.random.key(0))


# Each takes scores `[256, 1024]`, and a table of that shape.
KINDS = {
    "argmax": (lambda x, u: u.T[x.argmax(-1)], lambda x, u: rx.gather(u.T, x, batch_dims=0)),
    "argmax - 1": (
        lambda x, u: u.T[x.argmax(-1) - 1],
        lambda x, u: rx.gather(jnp.roll(u.T, 1, 0), x, batch_dims=0),
    ),
    "one_hot": (
        lambda x, u: u * jax.nn.one_hot(x.argmax(-1), 1024),
        lambda x, u: u * rx.one_hot(x),
    ),
    "crop": (jax.vmap(crop), jax.vmap(crop_by_hand)),
    "top_k": (lambda x, u: rows(u, jax.lax.top_k(x, 8)[1]), lambda x, u: rx.gather_top_k(u, x, 8)),
    "sort": (lambda x, u: rows(u, x.argsort()), lambda x, u: rx.sort_by(u, x, hard=True)),
    "compare": (
        lambda x, u: jnp.where(x > 0, u, u**2),
        lambda x, u: rx.where(rx.greater(x, 0), u, u**2),
    ),
    "round": (lambda x, u: u * jnp.round(x), lambda x, u: u * rx.round(x)),
    "sample": (
        lambda x, u: u * jax.random.bernoulli(jax.random.key(0), jax.nn.sigmoid(x)),
        lambda x, u: u * sampled_gate(x),
    ),
}


def race(name, ours, by_hand, params, *data):
    """Prints the median time of an Adam step on each loss."""
    optimizer = optax.adam(1e-3)

    def timer(loss):
        @jax.jit
        def step(params, state, data):
            updates, state = optimizer.update(jax.grad(loss)(params, *data), state, params)
            return optax.apply_updates(params, updates), state

        def seconds(steps):
            state, start = initial, time.perf_counter()
            for _ in range(steps):
                state = step(*state, data)
            jax.block_until_ready(state)
            return (time.perf_counter() - start) / steps

        initial = jax.block_until_ready(step(params, optimizer.init(params), data))
        return functools.partial(seconds, max(1, round(SECONDS_PER_ROUND / seconds(3))))

    timers = timer(ours), timer(by_hand)
    # The two take turns, so that a drift in the machine's speed slows both.
    rounds = [[timer() for timer in timers] for _ in range(ROUNDS)]
    first, second = map(statistics.median, zip(*rounds, strict=True))
    print(f"{name:32} {first * 1e3:8.3f} ms, by hand {second * 1e3:8.3f} ms: {first / second:.2f}")


def time_relax():
    key, (training, _) = jax.random.key(0), pointer_decoder.load_sets(0)
    explicit = functools.partial(pointer_decoder.loss, method="softmax")
    for size in BATCH_SIZES:
        batch = tuple(jnp.asarray(x[:size]) for x in training)
        params = pointer_decoder.init(key)
        race(
            f"relax, pointer, batch {size}",
            rx.relax(pointer_decoder.loss),
            explicit,
            params,
            batch,
            key,
        )
    params = tuple(jax.random.normal(key, (2, 256, 1024)))
    for name, functions in KINDS.items():
        plain, explicit = (lambda p, f=f: jnp.square(f(*p)).sum() for f in functions)
        race(f"relax, {name}", rx.relax(plain, ops="all"), explicit, params)


def leave_one_out(params, images, key, samples=4):
    """The loss of `binary_vae.py`, with the estimator written out."""
    logits = common.mlp(params["encoder"], images)
    probabilities = jax.nn.sigmoid(logits)
    codes = jax.random.bernoulli(key, probabilities, (samples, *logits.shape)).astype(float)
    errors = optax.sigmoid_binary_cross_entropy(common.mlp(params["decoder"], codes), images).sum(
        -1
    )
    advantages = jax.lax.stop_gradient(errors - errors.mean(0)) * samples / (samples - 1)
    log_probabilities = -optax.sigmoid_binary_cross_entropy(logits, codes).sum(-1)
    entropy = optax.sigmoid_binary_cross_entropy(logits, probabilities).sum(-1)
    return jnp.mean(errors + advantages * log_probabilities - entropy)


def play(policy, key, size, steps=40):
    """A batch of walks towards a goal: each step's rewards and log-probabilities."""

    def step(position, key):
        logits = common.mlp(policy, position)
        action = jax.nn.one_hot(jax.random.categorical(key, logits), 4)
        position += 0.1 * action @ jnp.array([[0, 1], [1, 0], [0, -1], [-1, 0]])
        log_probability = jnp.sum(action * jax.nn.log_softmax(logits), -1)
        return position, (-jnp.abs(position - 1).sum(-1), log_probability)

    return jax.lax.scan(step, jnp.zeros((size, 2)), jax.random.split(key, steps))[1]


def mean_return(policy, key, size):
    return rx.expectation(lambda key: play(policy, key, size)[0].sum(0).mean())(key)


def reward_to_go(policy, key, size, samples=4):
    """The same, with the estimator written out."""
    keys = jax.random.split(key, samples)
    rewards, log_probabilities = jax.vmap(lambda key: play(policy, key, size))(keys)
    to_go = jax.lax.cumsum(rewards, 1, reverse=True)
    advantages = jax.lax.stop_gradient(to_go - to_go.mean(0)) * samples / (samples - 1)
    return jnp.sum(rewards + advantages * log_probabilities, 1).mean()


def time_expectation():
    key, width = jax.random.key(0), binary_vae.LATENTS
    params = {
        "encoder": common.init_mlp(key, 64, 64, width),
        "decoder": common.init_mlp(key, width, 64, 64),
    }
    ours = functools.partial(binary_vae.loss, method="expectation")
    for size in BATCH_SIZES:
        images = jnp.float32(common.digits(0)[0][0][:size] > 0.5)
        race(f"expectation, VAE, batch {size}", ours, leave_one_out, params, images, key)
    for size in BATCH_SIZES:
        pair = (functools.partial(f, size=size) for f in (mean_return, reward_to_go))
        race(f"expectation, episodes, batch {size}", *pair, common.init_mlp(key, 2, 64, 4), key)


def time_diagnose():
    model, key = Transformer(), jax.random.key(0)
    tokens = jax.ShapeDtypeStruct((8, 1024), jnp.int32)
    params = jax.eval_shape(model.init, key, tokens)
    jax.clear_caches()
    start = time.perf_counter()
    report = rx.diagnose(model.apply, params, tokens, rngs={"dropout": key})
    print(f"diagnose, {model.layers} layers: {time.perf_counter() - start:.2f} s. {report}")


if __name__ == "__main__":
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}")
    time_relax()
    time_expectation()
    time_diagnose()
