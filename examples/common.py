"""What the examples share: the digits, a small network, a training loop and plots."""

import argparse
import functools
import itertools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

NUM_TRAINING_IMAGES = 1400


def digits(seed=0):
    """scikit-learn's 8 x 8 digits, shuffled: (images, labels) to train on, and the rest."""
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(seed).permutation(len(labels))
    images, labels = (images[order] / 16).astype(np.float32), labels[order].astype(np.int32)
    cut = NUM_TRAINING_IMAGES
    return (images[:cut], labels[:cut]), (images[cut:], labels[cut:])


def init_mlp(key, *sizes, gain=1.0):
    keys = jax.random.split(key, len(sizes) - 1)
    return [
        {"w": jax.random.normal(key, (n_in, n_out)) / np.sqrt(n_in / gain), "b": jnp.zeros(n_out)}
        for key, (n_in, n_out) in zip(keys, itertools.pairwise(sizes), strict=True)
    ]


def mlp(layers, x):
    for depth, layer in enumerate(layers):
        x = (jax.nn.relu(x) if depth else x) @ layer["w"] + layer["b"]
    return x


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def init_convnet(key, *channels, width=3):
    keys = jax.random.split(key, len(channels) - 1)
    return [
        {
            "w": jax.random.normal(key, (n_out, n_in, width, width)) / (width * np.sqrt(n_in)),
            "b": jnp.zeros((1, n_out, 1, 1)),
        }
        for key, (n_in, n_out) in zip(keys, itertools.pairwise(channels), strict=True)
    ]


def convnet(layers, x):
    """NCHW in and out, at the same resolution."""
    for depth, layer in enumerate(layers):
        x = jax.lax.conv(jax.nn.relu(x) if depth else x, layer["w"], (1, 1), "SAME") + layer["b"]
    return x


def train(loss, params, data, key, *, steps, learning_rate, evaluate, label, batch_size=64):
    """Runs Adam on `loss(params, batch, key)`, printing `evaluate(params)` as it goes.

    Returns the parameters, and the list of (step, evaluation).
    """
    optimizer = optax.adam(learning_rate)
    data, evaluate = jax.tree.map(jnp.asarray, data), jax.jit(evaluate)
    num_examples = len(jax.tree.leaves(data)[0])

    @jax.jit
    def update(params, state, data, step):
        batch_key, noise_key = jax.random.split(jax.random.fold_in(key, step))
        picks = jax.random.randint(batch_key, (batch_size,), 0, num_examples)
        grads = jax.grad(loss)(params, jax.tree.map(lambda x: x[picks], data), noise_key)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    state, curve = optimizer.init(params), [(0, float(evaluate(params)))]
    print(f"{label:>16}:", end="", flush=True)
    for step in range(1, steps + 1):
        params, state = update(params, state, data, step)
        if step % max(steps // 10, 1) == 0 or step == steps:
            curve.append((step, float(evaluate(params))))
            print(f" {curve[-1][1]:6.2f}", end="", flush=True)
    print()
    return params, curve


def train_vae(negative_elbo, width, method, seed, steps):
    """Trains on the binarised digits, with a code of this width, and evaluates on plain samples."""
    training, held_out = (np.float32(images > 0.5) for images, _ in digits(seed))
    encoder_key, decoder_key, train_key, test_key = jax.random.split(jax.random.key(seed), 4)
    params = {
        "encoder": init_mlp(encoder_key, 64, 64, width, gain=2),
        "decoder": init_mlp(decoder_key, width, 64, 64, gain=2),
    }
    ten_samples_each = np.tile(held_out, (10, 1))
    return train(
        functools.partial(negative_elbo, method=method),
        params,
        training,
        train_key,
        steps=steps,
        learning_rate=3e-3,
        evaluate=lambda params: negative_elbo(params, ten_samples_each, test_key, "no relaxation"),
        label=method,
    )[1]


def command_line(description, *, steps):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--steps", type=int, default=steps, help="training steps per model")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plots", type=Path, default=Path("plots"), help="folder for the plot")
    return parser.parse_args()


def new_figure(columns=1):
    """A figure that needs no display, and its axes."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.5 * columns, 3.6), layout="constrained")
    return figure, figure.subplots(1, columns)


def draw_curves(axes, curves, ylabel):
    for label, curve in curves.items():
        axes.plot(*zip(*curve, strict=True), label=label, marker=".")
    axes.set(xlabel="training step", ylabel=ylabel)
    axes.legend(frameon=False)


def save(figure, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
    print(f"Saved {path}")


def save_curves(curves, ylabel, path):
    figure, axes = new_figure()
    draw_curves(axes, curves, ylabel)
    save(figure, path)
