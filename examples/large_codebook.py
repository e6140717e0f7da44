"""Compress each digit to four bytes, and count how many of its 256 codes each quantiser uses.

A code that no input is near gets little or no gradient, so it stays where it started. Restarts move
it to the inputs. Two residual stages of 16 codes, or four features of four levels, fill a byte too.
"""

import functools

import common
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from vq_autoencoder import mlp

from jax_relax.nnx import ResidualQuantizer, ScalarQuantizer, VectorQuantizer

NUM_VECTORS, WIDTH, NUM_CODES, BATCH_SIZE = 4, 4, 256, 64
vector = functools.partial(VectorQuantizer, NUM_CODES, WIDTH)
residual = functools.partial(ResidualQuantizer, 2, 16, WIDTH)
DECAY = 0.97
RESTARTS = {"decay": DECAY, "restart_unused": True}
QUANTIZERS = {
    "softmax": vector,
    "softmax restarts": functools.partial(vector, **RESTARTS),
    "copy_gradient": functools.partial(vector, copy_gradient=True),
    "decay": functools.partial(vector, copy_gradient=True, decay=DECAY),
    "restart_unused": functools.partial(vector, copy_gradient=True, **RESTARTS),
    "rotation_trick": functools.partial(vector, rotation_trick=True, **RESTARTS),
    "residual": functools.partial(residual, copy_gradient=True, **RESTARTS),
    "scalar": lambda rngs: ScalarQuantizer([4] * WIDTH),
}


class Autoencoder(nnx.Module):
    def __init__(self, variant, rngs):
        self.encoder = mlp(64, NUM_VECTORS * WIDTH, rngs)
        self.decoder = mlp(NUM_VECTORS * WIDTH, 64, rngs)
        self.quantizer = QUANTIZERS[variant](rngs=rngs)

    def encode(self, images):
        return self.quantizer(self.encoder(images).reshape(-1, NUM_VECTORS, WIDTH))

    def error(self, quantized, images):
        return jnp.mean(jnp.square(self.decoder(quantized.reshape(len(images), -1)) - images))


@nnx.jit(static_argnames="loss_weight")
def train_step(model, optimizer, images, loss_weight):
    """The call also updates the quantiser's moving averages, as it would a `BatchNorm`'s."""

    def loss(model):
        output = model.encode(images)
        return model.error(output.quantized, images) + loss_weight * output.loss

    optimizer.update(model, nnx.grad(loss)(model))


@nnx.jit
def evaluate(model, images):
    """The codes, and the error of the images decoded from them over the pixels' variance."""
    codes = model.encode(images).codes
    return codes, model.error(model.quantizer.decode(codes), images) / images.var(axis=0).mean()


def run(variant, seed=0, steps=1000):
    """The held-out error, and how often the held-out images use each code, most used first."""
    (training, _), (held_out, _) = common.digits(seed)
    model = Autoencoder(variant, nnx.Rngs(seed))
    optimizer = nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.Param)
    # A relaxation trains the codebook without the auxiliary loss.
    loss_weight = 0.0 if variant.startswith("softmax") else 1.0
    for picks in np.random.default_rng(seed).integers(len(training), size=(steps, BATCH_SIZE)):
        train_step(model, optimizer, training[picks], loss_weight)
    model.eval()
    codes, error = jax.device_get(evaluate(model, held_out))
    one_row_each = codes.reshape(len(held_out) * NUM_VECTORS, -1)
    return float(error), np.sort(np.unique(one_row_each, axis=0, return_counts=True)[1])[::-1]


if __name__ == "__main__":
    args = common.command_line(__doc__, steps=1000)
    figure, axes = common.new_figure()
    print(f"Held-out error over variance, and codes used out of {NUM_CODES}")
    for variant in QUANTIZERS:
        error, counts = run(variant, args.seed, args.steps)
        print(f"{variant:>16}: {error:6.3f} {len(counts):4d}")
        axes.semilogy(counts, label=variant)
    axes.set(xlabel="code, most used first", ylabel="held-out vectors")
    axes.legend(frameon=False)
    common.save(figure, args.plots / "large_codebook.png")
