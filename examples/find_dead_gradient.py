"""Find out why a model stalls, and fix it in one line.

The model is the pointer of `pointer_decoder.py`, written with `jnp.argmax`. Its loss falls a
little, because the classifier learns, and nothing says that the scorer never moves.
"""

import common
import jax
import pointer_decoder

import jax_relax as rx


def report(loss, seed=0):
    """`diagnose` only traces, so any parameters and any batch will do."""
    key, (training, _) = jax.random.key(seed), pointer_decoder.load_sets(seed)
    return rx.diagnose(loss, pointer_decoder.init(key), training, key)


def run(seed=0, steps=600):
    """The curves of held-out accuracy, before and after the fix."""
    broken = pointer_decoder.loss
    print(f"rx.diagnose(loss, params, batch, key)\n\n{report(broken, seed)}\n")

    fixed = rx.relax(broken)
    print(f"rx.diagnose(rx.relax(loss), params, batch, key)\n\n{report(fixed, seed)}\n")

    print("Held-out accuracy during training")
    losses = {"loss": broken, "rx.relax(loss)": fixed}
    return {label: pointer_decoder.fit(loss, label, seed, steps) for label, loss in losses.items()}


if __name__ == "__main__":
    args = common.command_line(__doc__, steps=600)
    curves = run(args.seed, args.steps)
    print("Final held-out accuracy")
    for label, curve in curves.items():
        print(f"{label:>16}: {curve[-1][1]:6.3f}")
    common.save_curves(curves, "held-out accuracy", args.plots / "find_dead_gradient.png")
