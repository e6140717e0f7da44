"""Prunes the 64 hidden units of a digit classifier, by charging for each one that is in use.

The plain version keeps a unit while its logit is positive and charges for their number. A count
has no gradient, so no unit is ever removed.
"""

import common
import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jax_relax.nnx

UNITS, PRICE_PER_UNIT = 64, 1e-2
VERSIONS = ("plain threshold", "hard concrete")


class Threshold(nnx.Module):
    def __init__(self, features):
        self.logits = nnx.Param(jnp.ones(features))

    def __call__(self, inputs, **_):
        return inputs * (self.logits[...] > 0)

    def expected_l0(self):
        return jnp.sum(self.logits[...] > 0)


class Classifier(nnx.Module):
    def __init__(self, version, rngs):
        self.hidden, self.head = nnx.Linear(64, UNITS, rngs=rngs), nnx.Linear(UNITS, 10, rngs=rngs)
        if version == "hard concrete":
            self.gates = jax_relax.nnx.HardConcrete(UNITS, rngs=rngs)
        else:
            self.gates = Threshold(UNITS)

    def __call__(self, images, **mode):
        return self.head(self.gates(nnx.relu(self.hidden(images)), **mode))


def run(version, seed=0, steps=3000):
    """The training curve, the final accuracy, and the number of units left."""
    training, (images, labels) = common.digits(seed)
    graph, params, rest = nnx.split(Classifier(version, nnx.Rngs(seed)), nnx.Param, ...)

    def loss(params, batch, key):
        model = nnx.merge(graph, params, rest)
        error = common.cross_entropy(model(batch[0], rngs=key), batch[1])
        return error + PRICE_PER_UNIT * model.gates.expected_l0()

    def accuracy(params):
        logits = nnx.merge(graph, params, rest)(images, deterministic=True)
        return jnp.mean(logits.argmax(axis=-1) == labels)

    params, curve = common.train(
        loss,
        params,
        training,
        jax.random.key(seed),
        steps=steps,
        learning_rate=optax.cosine_decay_schedule(2e-2, steps),
        evaluate=accuracy,
        label=version,
    )
    gates = nnx.merge(graph, params, rest).gates(jnp.ones(UNITS), deterministic=True)
    return curve, curve[-1][1], int(jnp.count_nonzero(gates))


if __name__ == "__main__":
    args = common.command_line(__doc__, steps=3000)
    print("Held-out accuracy during training")
    results = {version: run(version, args.seed, args.steps) for version in VERSIONS}
    for version, (_, accuracy, units) in results.items():
        print(f"{version}: accuracy {accuracy:.3f} with {units} of {UNITS} units")
    curves = {version: result[0] for version, result in results.items()}
    common.save_curves(curves, "held-out accuracy", args.plots / "pruning.png")
