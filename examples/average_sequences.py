"""Average sequences that share a shape and differ in their timing.

Each is a peak and then a dip, at a speed of its own. Their mean, step by step, smears both away.
The cost of the best alignment finds a peak and a dip, but leaves them wherever the first
alignments fell. Soft-DTW weighs every alignment, and recovers the typical sequence.
"""

import common
import jax
import jax.numpy as jnp
import numpy as np

import jax_relax as rx

LENGTH = 48
PEAKS, DELAYS = (6, 26), (7, 16)


def shape(peak, delay):
    def bump(centre):
        return np.exp(-(((np.arange(LENGTH) - centre) / 2.5) ** 2))

    return np.float32(3 * bump(peak) - 2 * bump(peak + delay))


TYPICAL = shape(np.mean(PEAKS), np.mean(DELAYS))


def make_sequences(count, rng):
    clean = shape(rng.uniform(*PEAKS, (count, 1)), rng.uniform(*DELAYS, (count, 1)))
    return np.float32(clean + 0.1 * rng.normal(size=clean.shape))


def warping_cost(average, sequences, hard):
    return -rx.align(-((sequences[:, :, None] - average) ** 2), hard=hard).score.mean()


LOSSES = {
    "step by step": lambda average, batch, key: jnp.mean((batch - average) ** 2),
    "best alignment": lambda average, batch, key: warping_cost(average, batch, hard=True),
    "soft-DTW": lambda average, batch, key: warping_cost(average, batch, hard=False),
}


def run(name, seed=0, steps=800):
    """The average, and the curve of its mean squared distance from the typical sequence."""
    rng = np.random.default_rng(seed)
    sequences = make_sequences(256, rng)
    return common.train(
        LOSSES[name],
        jnp.zeros(LENGTH),
        sequences,
        jax.random.key(seed),
        steps=steps,
        learning_rate=0.1,
        evaluate=lambda average: jnp.mean((average - TYPICAL) ** 2),
        label=name,
        batch_size=8,
    )


if __name__ == "__main__":
    args = common.command_line(__doc__, steps=800)
    print("Mean squared distance from the typical sequence during training")
    figure, (left, right) = common.new_figure(columns=2)
    left.plot(make_sequences(8, np.random.default_rng(args.seed)).T, color="0.6", linewidth=1)
    right.plot(TYPICAL, "k:", label="typical sequence")
    for name in LOSSES:
        right.plot(run(name, args.seed, args.steps)[0], label=name)
    left.set(title="Eight of the sequences", xlabel="step")
    right.set(title="Their average", xlabel="step", ylim=left.get_ylim())
    right.legend(frameon=False)
    common.save(figure, args.plots / "average_sequences.png")
