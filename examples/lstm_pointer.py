"""Find the start and the end of a span with an LSTM decoder, supervising only the final answer.

Each padded sequence holds up to ten digits. One span of them is below 5 and the rest are not; the
task is to name the span's first and last digit. Over three iterations of a scan, the decoder scores
the positions, gathers the best start and end from the encoding `u`, and feeds both to an LSTM.
With `jnp.argmax` the LSTM and the scorer get no gradient, and nothing reports it.
"""

import common
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_relax.nnx import Gather

MAX_LENGTH, WIDTH, ITERATIONS = 10, 32, 3
METHODS = ("jnp.argmax", "softmax", "gumbel_softmax")


def make_sequences(images, labels, count, rng):
    """Sequences `[count, 10, 64]`, their masks, and the positions and classes of the two ends."""
    low, high = np.flatnonzero(labels < 5), np.flatnonzero(labels >= 5)
    lengths, spans = rng.integers(5, MAX_LENGTH + 1, (count, 1)), rng.integers(2, 5, (count, 1))
    starts, positions = rng.integers(lengths - spans + 1), np.arange(MAX_LENGTH)
    in_span = (starts <= positions) & (positions < starts + spans)
    members = np.where(in_span, rng.choice(low, in_span.shape), rng.choice(high, in_span.shape))
    mask, ends = positions < lengths, np.concatenate([starts, starts + spans - 1], axis=1)
    return (
        images[members] * mask[..., None],
        mask,
        ends,
        np.take_along_axis(labels[members], ends, 1),
    )


class Decoder(nnx.Module):
    def __init__(self, method, rngs):
        self.encoder = nnx.Linear(64, WIDTH, rngs=rngs)
        self.context = nnx.Conv(WIDTH, WIDTH, kernel_size=3, rngs=rngs)
        self.lstm = nnx.LSTMCell(2 * WIDTH, WIDTH, rngs=rngs)
        self.scorer = nnx.Linear(WIDTH, 2, use_bias=False, rngs=rngs)
        self.classifier = nnx.Linear(WIDTH, 5, rngs=rngs)
        self.gather = None if method == "jnp.argmax" else Gather(method=method, batch_dims=1)

    def point(self, u, scores, mask, key):
        """The rows of `u` `[B, N, D]` that `scores` `[B, 2, N]` choose, and their positions."""
        if self.gather is None:
            best = jnp.argmax(jnp.where(mask[:, None], scores, -jnp.inf), axis=-1)
            return jnp.take_along_axis(u, best[..., None], axis=1), best
        positions = jnp.arange(MAX_LENGTH)[None]
        return self.gather((u, positions), scores, where=mask[:, None], rngs=key)

    def __call__(self, sequences, mask, key):
        """Class logits `[iterations, B, 2, 5]` and positions `[iterations, B, 2]` for both ends."""
        u = nnx.relu(self.encoder(sequences)) * mask[..., None]
        context = self.context(u)

        @nnx.scan(in_axes=(None, nnx.Carry, 0), out_axes=(nnx.Carry, 0))
        def iterate(decoder, carry, key):
            state, rows = carry
            state, hidden = decoder.lstm(state, rows.reshape(len(u), -1))
            scores = decoder.scorer(nnx.tanh(context + hidden[:, None])).swapaxes(1, 2)
            rows, positions = decoder.point(u, scores, mask, key)
            return (state, rows), (decoder.classifier(rows), positions)

        zeros = jnp.zeros((len(u), WIDTH))
        start = (zeros, zeros), jnp.zeros((len(u), 2, WIDTH))
        return iterate(self, start, jax.random.split(key, ITERATIONS))[1]


def loss(model, batch, key):
    sequences, mask, _, classes = batch
    logits, _ = model(sequences, mask, key)
    classes = jnp.broadcast_to(classes, logits.shape[:-1])
    return common.cross_entropy(logits, classes)


def run(method, seed=0, steps=500):
    """The curve of held-out accuracy, the share of exact spans, and the layers that never moved."""
    rng, (seen, held_out) = np.random.default_rng(seed), common.digits(seed)
    training = make_sequences(*seen, 8000, rng)
    sequences, mask, ends, classes = make_sequences(*held_out, 1000, rng)
    init_key, key = jax.random.split(jax.random.key(seed))

    def predict(model):
        model = nnx.view(model, deterministic=True, raise_if_not_found=False)
        logits, positions = model(sequences, mask, key)
        return logits[-1].argmax(axis=-1), positions[-1]

    def accuracy(model):
        return jnp.mean(predict(model)[0] == classes)

    # With no "sample" stream the model holds only parameters, and is a pytree that optax can train.
    initial = Decoder(method, nnx.Rngs(params=init_key))
    options = {"steps": steps, "learning_rate": 1e-2, "evaluate": accuracy, "label": method}
    model, curve = common.train(loss, initial, training, key, **options)
    unmoved = jax.tree.map(jnp.array_equal, nnx.state(initial), nnx.state(model))
    frozen = [name for name, layer in unmoved.items() if jax.tree.all(layer)]
    return curve, jnp.all(jax.jit(predict)(model)[1] == ends, axis=-1).mean(), frozen


if __name__ == "__main__":
    args = common.command_line(__doc__, steps=500)
    print("Held-out accuracy during training")
    results = {method: run(method, args.seed, args.steps) for method in METHODS}
    print("Final held-out accuracy, spans found exactly, and layers that never trained")
    for method, (curve, exact, frozen) in results.items():
        print(f"{method:>16}: {curve[-1][1]:6.3f} {exact:6.3f}  {', '.join(frozen) or 'none'}")
    curves = {method: curve for method, (curve, *_) in results.items()}
    common.save_curves(curves, "held-out accuracy", args.plots / "lstm_pointer.png")
