"""A variational autoencoder of binarised digits, with four categorical latents of 8 classes.

Every model trains and is evaluated on hard samples. They differ only in the gradient that the
encoder receives through them: with a plain sample, none.
"""

import common
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_relax as rx

LATENTS, CLASSES = 4, 8
METHODS = ("no relaxation", "gumbel_softmax", "reinmax")


def negative_elbo(params, images, key, method):
    logits = common.mlp(params["encoder"], images).reshape(-1, LATENTS, CLASSES)
    if method == "no relaxation":
        code = jax.nn.one_hot(jax.random.categorical(key, logits), CLASSES)
    else:
        code = rx.one_hot(logits, method=method, key=key)
    pixels = common.mlp(params["decoder"], code.reshape(len(images), -1))
    reconstruction = optax.sigmoid_binary_cross_entropy(pixels, images).sum(axis=-1)
    log_posterior = jax.nn.log_softmax(logits)
    divergence = jnp.sum(jnp.exp(log_posterior) * (log_posterior + np.log(CLASSES)), axis=(1, 2))
    return jnp.mean(reconstruction + divergence)


def run(method, seed=0, steps=1000):
    return common.train_vae(negative_elbo, LATENTS * CLASSES, method, seed, steps)


if __name__ == "__main__":
    args = common.command_line(__doc__, steps=1000)
    print("Held-out negative ELBO during training (lower is better)")
    curves = {method: run(method, args.seed, args.steps)[1:] for method in METHODS}
    common.save_curves(curves, "held-out negative ELBO", args.plots / "categorical_vae.png")
