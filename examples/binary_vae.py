"""A variational autoencoder of binarised digits, with 24 binary latents.

Every model trains and is evaluated on hard samples. With a plain sample, the encoder receives no
gradient from the reconstruction. `rx.expectation` gives it one, from four samples of each image.
"""

import common
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_relax as rx

LATENTS = 24
METHODS = ("no relaxation", "gumbel_softmax", "reinmax", "expectation")


def negative_elbo(params, images, key, method):
    logits = common.mlp(params["encoder"], images)
    probabilities = jax.nn.sigmoid(logits)
    if method == "no relaxation":
        code = jax.random.bernoulli(key, probabilities).astype(float)
    else:
        code = rx.gate(logits, method=method, key=key)
    pixels = common.mlp(params["decoder"], code)
    reconstruction = optax.sigmoid_binary_cross_entropy(pixels, images).sum(axis=-1)
    entropy = optax.sigmoid_binary_cross_entropy(logits, probabilities).sum(axis=-1)
    return jnp.mean(reconstruction + LATENTS * np.log(2) - entropy)


def loss(params, images, key, method):
    if method != "expectation":
        return negative_elbo(params, images, key, method)
    mean = rx.expectation(lambda key: negative_elbo(params, images, key, "no relaxation"))
    return mean(key)


def run(method, seed=0, steps=2000):
    return common.train_vae(loss, LATENTS, method, seed, steps)


if __name__ == "__main__":
    args = common.command_line(__doc__, steps=2000)
    print("Held-out negative ELBO during training (lower is better)")
    curves = {method: run(method, args.seed, args.steps)[1:] for method in METHODS}
    common.save_curves(curves, "held-out negative ELBO", args.plots / "binary_vae.png")
