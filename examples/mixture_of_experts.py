"""Classify digits with two of eight tiny experts per image, routed by a Linen `TopKRouter`.

Each expert has a hidden layer of one unit, so it can tell few digits apart and the routing
matters. With gates of 1 at the two largest logits, found by plain `jnp.argmax`, the router gets no
gradient and stays random. With a capacity, each expert runs only on the images dispatched to it.
Training drops the images that find an expert full, and evaluation drops none.
"""

import functools

import common
import flax.linen as nn
import jax
import jax.numpy as jnp

from jax_relax.linen import TopKRouter

NUM_EXPERTS, K, NUM_CLASSES = 8, 2, 10
BALANCE_WEIGHT, Z_WEIGHT = 0.3, 0.001
VARIANTS = {
    "jnp.argmax": {"gate": "k_hot"},
    "top_k": {},
    "k_hot": {"gate": "k_hot"},
    "capacity": {"capacity_factor": 1.25},
    "probability": {"capacity_factor": 1.25, "gate": "probability", "return_stats": True},
}


class Expert(nn.Module):
    @nn.compact
    def __call__(self, images):
        return nn.Dense(NUM_CLASSES)(nn.tanh(nn.Dense(1)(images)))


# From `[experts, images, pixels]` to `[experts, images, classes]`.
Experts = nn.vmap(Expert, variable_axes={"params": 0}, split_rngs={"params": True})


class Mixture(nn.Module):
    variant: str

    @nn.compact
    def __call__(self, images, expert_mask=None, *, training=False):
        """The class logits, and the router's output."""
        router = TopKRouter(NUM_EXPERTS, K, **VARIANTS[self.variant])
        routing = router(images, expert_mask=expert_mask, deterministic=not training)
        if self.variant == "jnp.argmax":
            routing = jax.lax.stop_gradient(routing)  # All that two hard argmaxes would give.
        if routing.capacity is not None:
            return routing.combine(Experts()(routing.dispatch(images))), routing
        answers = Experts()(jnp.broadcast_to(images, (NUM_EXPERTS, *images.shape)))
        return jnp.einsum("be,ebc->bc", routing.weights, answers), routing


def run(variant, seed=0, steps=1000):
    """The curve of held-out accuracy, and the trained model as a function of its keywords."""
    training, (images, labels) = common.digits(seed)
    init_key, train_key = jax.random.split(jax.random.key(seed))
    model = Mixture(variant)

    def loss(variables, batch, key):
        logits, routing = model.apply(variables, batch[0], training=True)
        total = common.cross_entropy(logits, batch[1]) + BALANCE_WEIGHT * routing.loss
        return total if routing.z_loss is None else total + Z_WEIGHT * routing.z_loss

    def accuracy(variables):
        return jnp.mean(model.apply(variables, images)[0].argmax(axis=-1) == labels)

    options = {"steps": steps, "learning_rate": 1e-2, "evaluate": accuracy, "label": variant}
    variables = jax.jit(model.init)(init_key, images)
    variables, curve = common.train(loss, variables, training, train_key, **options)
    trained = functools.partial(model.apply, variables, images)
    return curve, jax.jit(trained, static_argnames="training")


if __name__ == "__main__":
    args = common.command_line(__doc__, steps=1000)
    print("Held-out accuracy during training")
    curves, models, counts = {}, {}, {}
    for variant in VARIANTS:
        curves[variant], models[variant] = run(variant, args.seed, args.steps)
    _, (_, labels) = common.digits(args.seed)
    print("Final accuracy, the same without the busiest expert, and the slots that training drops")
    for variant, model in models.items():
        _, routing = model(training=True)
        chosen = jax.nn.one_hot(routing.indices, NUM_EXPERTS).sum(axis=1)
        counts[variant] = chosen.T @ jax.nn.one_hot(labels, NUM_CLASSES)
        logits, _ = model(expert_mask=jnp.arange(NUM_EXPERTS) != chosen.sum(axis=0).argmax())
        without = jnp.mean(logits.argmax(axis=-1) == labels)
        dropped = 0 if routing.dropped is None else routing.dropped
        print(f"{variant:>16}: {curves[variant][-1][1]:6.3f} {without:6.3f} {dropped:6.3f}")

    figure, (left, right) = common.new_figure(columns=2)
    common.draw_curves(left, curves, "held-out accuracy")
    figure.colorbar(right.imshow(counts["top_k"], cmap="Blues"), label="held-out images")
    right.set(title="routing with top_k", xlabel="digit", ylabel="expert", xticks=range(10))
    common.save(figure, args.plots / "mixture_of_experts.png")
