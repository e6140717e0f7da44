"""Segment noisy digits through a true argmax over the channels of NCHW logits.

The loss sees only the hard mask, transposed to NHWC for whatever comes next. With `jnp.argmax`
the convolutions receive no gradient.
"""

import functools

import common
import jax
import jax.numpy as jnp
import numpy as np

import jax_relax as rx


def noisy_digits(images, rng):
    """Noisy NCHW inputs, and NHWC masks of where the ink is."""
    clean = images.reshape(-1, 1, 8, 8)
    noisy = clean + rng.normal(0, 0.2, clean.shape).astype(np.float32)
    return noisy, np.float32(clean > 0.5).transpose(0, 2, 3, 1)


def segment(params, images, argmax):
    logits = common.convnet(params, images)  # [B, 2, H, W]
    mask = argmax(logits, axis=1, keepdims=True)  # [B, 1, H, W]
    return mask.transpose(0, 2, 3, 1).astype(float)


def loss(params, batch, key, argmax):
    images, masks = batch
    return jnp.mean((segment(params, images, argmax) - masks) ** 2)


def run(label, argmax, seed=0, steps=300):
    rng = np.random.default_rng(seed)
    training, (images, masks) = (noisy_digits(images, rng) for images, _ in common.digits(seed))
    init_key, train_key = jax.random.split(jax.random.key(seed))
    return common.train(
        functools.partial(loss, argmax=argmax),
        common.init_convnet(init_key, 1, 8, 2),
        training,
        train_key,
        steps=steps,
        learning_rate=3e-3,
        evaluate=lambda params: jnp.mean(segment(params, images, jnp.argmax) == masks),
        label=label,
    )[1]


if __name__ == "__main__":
    args = common.command_line(__doc__, steps=300)
    print("Held-out pixel accuracy during training")
    choices = {"jnp.argmax": jnp.argmax, "rx.argmax": rx.argmax}
    curves = {name: run(name, argmax, args.seed, args.steps) for name, argmax in choices.items()}
    common.save_curves(curves, "held-out pixel accuracy", args.plots / "channel_argmax.png")
