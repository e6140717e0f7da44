"""Times a training step under `relax` against one with `gather`, and `diagnose` on a transformer.

Run `python benchmarks/transforms.py` on a quiet machine.
"""

import functools
import statistics
import sys
import time
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import jax_relax as rx

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

import pointer_decoder

BATCH_SIZES = (64, 1024)
ROUNDS, STEPS_PER_ROUND = 15, 100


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


def step_timer(loss, batch):
    """A function that gives the mean seconds of an Adam step on the pointer model."""
    key, optimizer = jax.random.key(0), optax.adam(1e-2)

    @jax.jit
    def step(params, state, batch):
        updates, state = optimizer.update(jax.grad(loss)(params, batch, key), state, params)
        return optax.apply_updates(params, updates), state

    params = pointer_decoder.init(key)
    initial = jax.block_until_ready(step(params, optimizer.init(params), batch))

    def seconds():
        state, start = initial, time.perf_counter()
        for _ in range(STEPS_PER_ROUND):
            state = step(*state, batch)
        jax.block_until_ready(state)
        return (time.perf_counter() - start) / STEPS_PER_ROUND

    return seconds


def time_relax():
    training, _ = pointer_decoder.load_sets(0)
    losses = (
        rx.relax(pointer_decoder.loss),
        functools.partial(pointer_decoder.loss, method="softmax"),
    )
    for size in BATCH_SIZES:
        batch = tuple(jnp.asarray(x[:size]) for x in training)
        timers = [step_timer(loss, batch) for loss in losses]
        # The two take turns, so that a drift in the machine's speed slows both.
        rounds = [[timer() for timer in timers] for _ in range(ROUNDS)]
        relaxed, by_hand = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"Pointer step, batch {size}: relax {relaxed * 1e6:.0f} us, "
            f"gather {by_hand * 1e6:.0f} us, ratio {relaxed / by_hand:.2f}"
        )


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
    time_diagnose()
