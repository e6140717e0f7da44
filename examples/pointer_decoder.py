"""Learn which image of a padded set to look at, when only the final answer is supervised.

Each set holds 3 to 8 digits, of which exactly one is a 0 to 4. A scorer picks one image and a
linear layer names its class. With `jnp.argmax` the scorer gets no gradient and never learns.
"""

import functools

import common
import jax
import jax.numpy as jnp
import numpy as np

import jax_relax as rx

MAX_SET_SIZE = 8
METHODS = ("argmax", "softmax", "gumbel_softmax", "sparsemax")


def make_sets(images, labels, count, rng):
    """Padded sets `[count, 8, 64]`, their masks, and the class of the one low digit in each."""
    low, high = np.flatnonzero(labels < 5), np.flatnonzero(labels >= 5)
    sizes = rng.integers(3, MAX_SET_SIZE + 1, count)
    members, targets = rng.choice(high, (count, MAX_SET_SIZE)), rng.choice(low, count)
    members[np.arange(count), rng.integers(sizes)] = targets
    mask = np.arange(MAX_SET_SIZE) < sizes[:, None]
    return jnp.asarray(images[members] * mask[..., None]), mask, labels[targets]


def load_sets(seed):
    """4,000 sets to train on, and 1,000 made of held-out images."""
    rng, (seen, held_out) = np.random.default_rng(seed), common.digits(seed)
    return make_sets(*seen, 4000, rng), make_sets(*held_out, 1000, rng)


def init(key):
    scorer_key, classifier_key = jax.random.split(key)
    return {
        "scorer": common.init_mlp(scorer_key, 64, 32, 1),
        "classifier": common.init_mlp(classifier_key, 64, 5),
    }


def classify(params, sets, mask, method="argmax", key=None):
    scores = common.mlp(params["scorer"], sets)[..., 0]
    if method == "argmax":
        best = jnp.argmax(jnp.where(mask, scores, -jnp.inf), axis=-1)
        image = sets[jnp.arange(len(sets)), best]
    else:
        image = rx.gather(sets, scores, batch_dims=1, where=mask, method=method, key=key)
    return common.mlp(params["classifier"], image)


def loss(params, batch, key, method="argmax"):
    sets, mask, labels = batch
    logits = classify(params, sets, mask, method, key)
    return common.cross_entropy(logits, labels)


def fit(loss, label, seed=0, steps=600):
    """The curve of held-out accuracy. Every model is evaluated with the plain argmax."""
    training, (sets, mask, labels) = load_sets(seed)
    init_key, train_key = jax.random.split(jax.random.key(seed))

    def accuracy(params):
        return jnp.mean(classify(params, sets, mask).argmax(axis=-1) == labels)

    options = {"steps": steps, "learning_rate": 1e-2, "evaluate": accuracy, "label": label}
    return common.train(loss, init(init_key), training, train_key, **options)[1]


def run(method, seed=0, steps=600):
    label = "jnp.argmax" if method == "argmax" else method
    return fit(functools.partial(loss, method=method), label, seed, steps)


if __name__ == "__main__":
    args = common.command_line(__doc__, steps=600)
    print("Held-out accuracy during training")
    curves = {method: run(method, args.seed, args.steps) for method in METHODS}
    print("Final held-out accuracy")
    for method, curve in curves.items():
        print(f"{method:>16}: {curve[-1][1]:6.3f}")
    common.save_curves(curves, "held-out accuracy", args.plots / "pointer_decoder.png")
