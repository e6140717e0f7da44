"""Classify digits with two of eight tiny experts per image, routed by a Linen `TopKRouter`.

Each expert has a hidden layer of one unit, so it can tell few digits apart and the routing
matters. With gates of 1 at the two largest logits, found by plain `jnp.argmax`, the router gets no
gradient and stays random.
"""

import common
import flax.linen as nn
import jax
import jax.numpy as jnp

from jax_relax.linen import TopKRouter

NUM_EXPERTS, K, NUM_CLASSES = 8, 2, 10
BALANCE_WEIGHT = 0.01
GATES = ("jnp.argmax", "top_k", "k_hot")


class Expert(nn.Module):
    @nn.compact
    def __call__(self, images):
        return nn.Dense(NUM_CLASSES)(nn.tanh(nn.Dense(1)(images)))


# At this size it is simplest to run every expert: `[batch, experts, classes]`.
Experts = nn.vmap(
    Expert,
    variable_axes={"params": 0},
    split_rngs={"params": True},
    in_axes=None,
    out_axes=1,
    axis_size=NUM_EXPERTS,
)


class Mixture(nn.Module):
    gate: str

    @nn.compact
    def __call__(self, images):
        """The class logits, and the router's output."""
        plain = self.gate == "jnp.argmax"
        routing = TopKRouter(NUM_EXPERTS, K, gate="k_hot" if plain else self.gate)(images)
        if plain:
            routing = jax.lax.stop_gradient(routing)  # All that two hard argmaxes would give.
        answers = jnp.take_along_axis(Experts()(images), routing.indices[..., None], axis=1)
        return jnp.einsum("bk,bkc->bc", routing.gates, answers), routing


def run(gate, seed=0, steps=1000):
    """The curve of held-out accuracy, and the count of each digit that each expert receives."""
    training, (images, labels) = common.digits(seed)
    init_key, train_key = jax.random.split(jax.random.key(seed))
    model = Mixture(gate)

    def loss(variables, batch, key):
        logits, routing = model.apply(variables, batch[0])
        error = common.cross_entropy(logits, batch[1])
        return error + BALANCE_WEIGHT * routing.loss

    def accuracy(variables):
        return jnp.mean(model.apply(variables, images)[0].argmax(axis=-1) == labels)

    options = {"steps": steps, "learning_rate": 1e-2, "evaluate": accuracy, "label": gate}
    variables = jax.jit(model.init)(init_key, images)
    variables, curve = common.train(loss, variables, training, train_key, **options)
    experts = jax.jit(model.apply)(variables, images)[1].indices
    return curve, jnp.zeros((NUM_EXPERTS, NUM_CLASSES)).at[experts, labels[:, None]].add(1)


if __name__ == "__main__":
    args = common.command_line(__doc__, steps=1000)
    print("Held-out accuracy during training")
    curves, counts = {}, {}
    for gate in GATES:
        curves[gate], counts[gate] = run(gate, args.seed, args.steps)
    print("Final held-out accuracy, and the busiest expert's share of the load")
    for gate in GATES:
        load = counts[gate].sum(axis=1) / counts[gate].sum()
        print(f"{gate:>16}: {curves[gate][-1][1]:6.3f} {load.max():6.2f}")

    figure, (left, right) = common.new_figure(columns=2)
    common.draw_curves(left, curves, "held-out accuracy")
    figure.colorbar(right.imshow(counts["top_k"], cmap="Blues"), label="held-out images")
    right.set(title="routing with top_k", xlabel="digit", ylabel="expert", xticks=range(10))
    common.save(figure, args.plots / "mixture_of_experts.png")
