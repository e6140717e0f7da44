"""Trains the default `VectorQuantizer` on data in its own units. Each cell is three seeds.

`digits` multiplies an encoder's output by 0.03, 1 and 30. `stream` compresses the residual stream
of distilgpt2, which it downloads, beside a quantiser written by hand.
"""

import argparse
import functools
from pydoc_data.topics import topics

import common
import gpt2
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jax_relax as rx

SEEDS, STEPS, BATCH_SIZE = range(3), 1000, 64
SCALES, TEMPERATURES = (0.03, 1.0, 30.0), (0.1, 0.3, 1.0, 3.0)
DEPTH, NUM_TEXTS, NUM_HELD_OUT, TEXT_LENGTH = 3, 96, 16, 64


def trained(loss, params, data, key, learning_rate):
    optimizer = optax.adam(learning_rate)

    def update(carry, picks):
        params, state = carry
        updates, state = optimizer.update(jax.grad(loss)(params, data[picks]), state)
        return (optax.apply_updates(params, updates), state), None

    picks = jax.random.randint(key, (STEPS, BATCH_SIZE), 0, len(data))
    return jax.lax.scan(update, (params, optimizer.init(params)), picks)[0][0]


def print_row(name, cells):
    """Each cell is a list of errors, one for each seed."""
    texts = (f"{np.mean(cell):.3f} ({min(cell):.3f} to {max(cell):.3f})" for cell in cells)
    print(f"| {name} | {' | '.join(texts)} |", flush=True)


@jax.jit(static_argnames="from_data")
def digit_error(key, training, held_out, scale, temperature, from_data):
    """The autoencoder of `examples/vq_autoencoder.py`, which does not add the quantiser's loss."""
    encoder_key, decoder_key, codebook_key, train_key = jax.random.split(key, 4)
    encoder = common.init_mlp(encoder_key, 64, 64, 16)
    decoder = common.init_mlp(decoder_key, 16, 64, 64)

    def encode(encoder, images):
        return scale * common.mlp(encoder, images).reshape(-1, 4, 4)

    start = {"codebook_init": rx.kmeans_init(encode(encoder, training))} if from_data else {}
    quantizer = rx.nnx.VectorQuantizer(16, 4, **start, rngs=nnx.Rngs(params=codebook_key))

    def loss(params, images):
        encoder, quantizer, decoder = params
        vectors = quantizer(encode(encoder, images), temperature=temperature).quantized
        # The decoder starts out expecting codes of size 1.
        vectors = vectors / scale if from_data else vectors
        return jnp.mean(jnp.square(common.mlp(decoder, vectors.reshape(-1, 16)) - images))

    params = trained(loss, (encoder, quantizer, decoder), training, train_key, 3e-3)
    return loss(params, held_out) / held_out.var(axis=0).mean()


def digits():
    splits = [[images for images, _ in common.digits(seed)] for seed in SEEDS]

    def errors(*settings):
        return [digit_error(jax.random.key(seed), *splits[seed], *settings) for seed in SEEDS]

    print(f"| Start, temperature | Scale {' | '.join(map(str, SCALES))} |\n|---|---|---|---|")
    for start, from_data in ("`kmeans_init`", True), ("random", False):
        for temperature in None, *TEMPERATURES:
            cells = [errors(scale, temperature, from_data) for scale in SCALES]
            print_row(f"{start}, {temperature or 'default'}", cells)


def residual_streams():
    """`[NUM_TEXTS, TEXT_LENGTH, 768]`, for passages of Python's reference manual."""
    weights, tokenizer = gpt2.load()
    tokens = np.array(tokenizer.encode(" ".join(" ".join(topics.values()).split())).ids)
    texts = tokens[: len(tokens) // TEXT_LENGTH * TEXT_LENGTH].reshape(-1, TEXT_LENGTH)
    run = jax.jit(functools.partial(gpt2.residual_stream, depth=DEPTH))
    chosen = np.random.default_rng(0).permutation(texts)[:NUM_TEXTS]
    return np.stack([run(weights, weights["wte.weight"][text]) for text in chosen])


def by_hand(quantizer, x):
    """The codes and the auxiliary loss of van den Oord et al. (2017), with a copied gradient."""
    codebook, fixed = quantizer.codebook[...], jax.lax.stop_gradient
    codes = codebook[jnp.argmin(jnp.sum(codebook**2, axis=-1) - 2 * x @ codebook.T, axis=-1)]
    loss = jnp.mean((fixed(x) - codes) ** 2) + 0.25 * jnp.mean((x - fixed(codes)) ** 2)
    return x + fixed(codes - x), loss


def by_library(quantizer, x, loss_weight=0.0, temperature=None):
    output = quantizer(x, temperature=temperature)
    return output.quantized, loss_weight * output.loss


QUANTIZERS = {
    "by hand, copied gradient": by_hand,
    "default": by_library,
    "default, with `loss` added": functools.partial(by_library, loss_weight=1.0),
    "temperature 1": functools.partial(by_library, temperature=1.0),
}


@jax.jit(static_argnames="width")
def stream_model(key, training, width):
    """64 codes, for the vectors themselves or behind a random projection to this width."""
    projection_key, codebook_key = jax.random.split(key)
    model = {}
    if width:
        encoder = jax.nn.initializers.orthogonal()(projection_key, (training.shape[1], width))
        model, training = {"encoder": encoder, "decoder": encoder.T}, training @ encoder
    start, rngs = rx.kmeans_init(training), nnx.Rngs(params=codebook_key)
    quantizer = rx.nnx.VectorQuantizer(64, training.shape[1], codebook_init=start, rngs=rngs)
    return model | {"quantizer": quantizer}


@jax.jit(static_argnames="name")
def stream_error(key, model, training, held_out, name):
    def errors(model, x):
        encoded = x @ model["encoder"] if "encoder" in model else x
        codes, auxiliary = QUANTIZERS[name](model["quantizer"], encoded)
        decoded = codes @ model["decoder"] if "decoder" in model else codes
        return jnp.mean(jnp.square(decoded - x)), auxiliary

    model = trained(lambda *args: sum(errors(*args)), model, training, key, 2e-3)
    return errors(model, held_out)[0]


def stream():
    vectors = residual_streams()
    vectors -= np.median(vectors, axis=(0, 1))
    # A text's first vector is some 25 times as long as the others, and would swamp the variance.
    variance, tasks = vectors[:, 1:].var(axis=(0, 1)).mean(), []
    for width, first in (None, 0), (16, 0), (16, 1):
        parts = np.split(vectors[:, first:], [NUM_HELD_OUT])
        held_out, training = (part.reshape(-1, vectors.shape[-1]) for part in parts)
        keys = [jax.random.split(jax.random.key(seed)) for seed in SEEDS]
        tasks.append([(b, stream_model(a, training, width), training, held_out) for a, b in keys])
    print("| Quantiser | Width 768 | Width 16 | Width 16, no first token |\n|---|---|---|---|")
    for name in QUANTIZERS:
        print_row(name, [[stream_error(*run, name) / variance for run in runs] for runs in tasks])


if __name__ == "__main__":
    tables = {"digits": digits, "stream": stream}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    tables[parser.parse_args().table]()
