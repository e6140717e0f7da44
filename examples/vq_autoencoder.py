"""Compress each digit to four codes out of 16, with a vector-quantised autoencoder in NNX.

With a plain `jnp.argmin` the encoder gets no gradient, so the decoder must make do with the codes
of a random projection. A relaxation trains the encoder, and so does the classic copied gradient.
"""

import common
import jax
import jax.numpy as jnp
from flax import nnx

from jax_relax.nnx import VectorQuantizer

NUM_VECTORS, WIDTH, NUM_CODES = 4, 4, 16
VARIANTS = {
    "jnp.argmin": {},
    "softmax": {"method": "softmax"},
    "gumbel_softmax": {"method": "gumbel_softmax"},
    "copy_gradient": {"copy_gradient": True},
}


def mlp(n_in, n_out, rngs):
    return nnx.Sequential(
        nnx.Linear(n_in, 64, rngs=rngs), nnx.relu, nnx.Linear(64, n_out, rngs=rngs)
    )


class Autoencoder(nnx.Module):
    def __init__(self, variant, rngs):
        self.plain = variant == "jnp.argmin"
        self.encoder = mlp(64, NUM_VECTORS * WIDTH, rngs)
        self.quantizer = VectorQuantizer(NUM_CODES, WIDTH, **VARIANTS[variant], rngs=rngs)
        self.decoder = mlp(NUM_VECTORS * WIDTH, 64, rngs)

    def __call__(self, images, key=None):
        """The reconstructions, and the quantiser's output."""
        vectors = self.encoder(images).reshape(-1, NUM_VECTORS, WIDTH)
        output = self.quantizer(vectors, rngs=key)
        # Indexing by the codes is `codebook[jnp.argmin(distances)]`.
        quantized = self.quantizer.codebook[output.codes] if self.plain else output.quantized
        return self.decoder(quantized.reshape(len(images), -1)), output


def loss(model, images, key):
    reconstructions, output = model(images, key)
    error = jnp.mean(jnp.square(reconstructions - images))
    # A relaxation trains the codebook by itself; the copied gradient needs the auxiliary loss.
    return error + output.loss if model.quantizer.copy_gradient else error


def reconstruct(model, images):
    return nnx.view(model, deterministic=True)(images)


def run(variant, seed=0, steps=1000):
    """The trained model, and the curve of its held-out error over the pixels' variance."""
    (training, _), (held_out, _) = common.digits(seed)
    init_key, train_key = jax.random.split(jax.random.key(seed))

    def relative_error(model):
        error = jnp.mean(jnp.square(reconstruct(model, held_out)[0] - held_out))
        return error / held_out.var(axis=0).mean()

    # With no "sample" stream the model holds only parameters, and is a pytree that optax can train.
    model = Autoencoder(variant, nnx.Rngs(params=init_key))
    options = {"steps": steps, "learning_rate": 3e-3, "evaluate": relative_error, "label": variant}
    return common.train(loss, model, training, train_key, **options)


def plot(curves, rows, path):
    figure, (left, right) = common.new_figure(columns=2)
    common.draw_curves(left, curves, "held-out error / variance")
    left.set_ylim(0, 1.2)
    tiles = jnp.stack(list(rows.values())).reshape(len(rows), -1, 8, 8)
    sheet = jnp.pad(tiles, [(0, 0), (0, 0), (1, 1), (1, 1)]).swapaxes(1, 2)
    right.imshow(sheet.reshape(10 * len(rows), -1), cmap="gray_r", vmin=0, vmax=1)
    right.set_xticks([])
    right.set_yticks([10 * row + 4.5 for row in range(len(rows))], labels=list(rows))
    common.save(figure, path)


if __name__ == "__main__":
    args = common.command_line(__doc__, steps=1000)
    print("Held-out error over variance during training")
    results = {variant: run(variant, args.seed, args.steps) for variant in VARIANTS}
    _, (images, _) = common.digits(args.seed)
    rows = {"original": images[:8]}
    print("Final held-out error over variance, and codebook perplexity")
    for variant, (model, curve) in results.items():
        reconstructions, output = reconstruct(model, images)
        rows[variant] = reconstructions[:8]
        print(f"{variant:>16}: {curve[-1][1]:6.3f} {output.perplexity:6.1f}")
    curves = {variant: curve for variant, (_, curve) in results.items()}
    plot(curves, rows, args.plots / "vq_autoencoder.png")
