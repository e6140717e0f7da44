"""A digit classifier whose every weight is -1, 0 or 1 times a learned step for its output unit.

With plain rounding only the steps and the biases train: the weights keep their random signs.
"""

import common
import jax
import jax.numpy as jnp
import optax

import jax_relax as rx

QUANTISERS = {
    "plain rounding": lambda w, step: step * jnp.round(jnp.clip(w / step, -1, 1)),
    "rx.quantize": lambda w, step: rx.quantize(w, step, -1, 1),
    "full precision": lambda w, step: w,
}


def init(key):
    layers = common.init_mlp(key, 64, 64, 10, gain=2)
    # The step is learned as a logarithm, so that it stays positive.
    return [layer | {"log_step": jnp.log(2 * jnp.abs(layer["w"]).mean(axis=0))} for layer in layers]


def classify(layers, images, name):
    quantise = QUANTISERS[name]
    ternary = [layer | {"w": quantise(layer["w"], jnp.exp(layer["log_step"]))} for layer in layers]
    return common.mlp(ternary, images)


def run(name, seed=0, steps=2000):
    training, (images, labels) = common.digits(seed)
    init_key, train_key = jax.random.split(jax.random.key(seed))
    return common.train(
        lambda layers, batch, _: common.cross_entropy(classify(layers, batch[0], name), batch[1]),
        init(init_key),
        training,
        train_key,
        steps=steps,
        learning_rate=optax.cosine_decay_schedule(5e-3, steps),
        evaluate=lambda layers: jnp.mean(classify(layers, images, name).argmax(axis=-1) == labels),
        label=name,
    )[1]


if __name__ == "__main__":
    args = common.command_line(__doc__, steps=2000)
    print("Held-out accuracy during training")
    curves = {name: run(name, args.seed, args.steps) for name in QUANTISERS}
    common.save_curves(curves, "held-out accuracy", args.plots / "ternary_network.png")
