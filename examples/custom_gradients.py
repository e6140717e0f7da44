"""Give your own function the gradient you choose, whatever its inputs."""

import jax
import jax.numpy as jnp

import jax_relax as rx


def misclassified(logits, labels):
    return jnp.argmax(logits, axis=-1) != labels


def chance_of_mistake(logits, labels):
    return 1 - jnp.take_along_axis(jax.nn.softmax(logits), labels[:, None], axis=-1)[:, 0]


# Mixed inputs: the integer labels need no handling, and the boolean result becomes a float.
zero_one_loss = rx.straight_through(misclassified, chance_of_mistake)


# Several inputs: one gradient each. The string needs none, and that of the scalar `z` is summed.
@rx.custom_gradient
def above(x, z, scope="above"):
    with jax.named_scope(scope):
        slope = jnp.maximum(1 - jnp.abs(x - z), 0)
        return jnp.float32(x > z), lambda upstream: (upstream * slope, -upstream * slope)


def to_power_of_two(x):
    return jnp.sign(x) * 2 ** jnp.round(jnp.log2(jnp.abs(x)))


# The identity as a surrogate, for a rounding that the library does not have.
power_of_two = rx.straight_through(to_power_of_two, lambda x: x)


def compare(title, plain, relaxed, x):
    print(f"{title}\n  value:            {relaxed(x)}")
    for name, function in ("plain", plain), ("custom", relaxed):
        gradient = jax.grad(lambda x, f=function: jnp.float32(f(x)).sum())(x)
        print(f"  {name + ' gradient:':17} {gradient.ravel()}")


if __name__ == "__main__":
    jnp.set_printoptions(precision=3, suppress=True)
    x, labels = jnp.array([-0.4, 0.2, 0.7, 1.3]), jnp.array([1, 0])
    compare(
        "The 0-1 loss of logits and integer labels",
        lambda logits: misclassified(logits, labels),
        lambda logits: zero_one_loss(logits, labels),
        x.reshape(2, 2),
    )
    compare(
        "A comparison, differentiated in its threshold",
        lambda z: x > z,
        lambda z: above(x, z, scope="name"),
        jnp.float32(0.5),
    )
    compare("Rounding to a power of two", to_power_of_two, power_of_two, x)
