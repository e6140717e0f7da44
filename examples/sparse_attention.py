"""Train a small causal transformer to reverse a sequence, with softmax and with sparse attention.

All three learn the task. Softmax leaves a little weight on every earlier token, where entmax and
sparsemax give most of them exactly none.
"""

import common
import jax
import jax.numpy as jnp
import numpy as np

import jax_relax as rx

METHODS = ("softmax", "entmax15", "sparsemax")
VOCABULARY, HALF, WIDTH, HEADS, LAYERS = 10, 12, 32, 2, 2


def sequences(rng, count):
    """Random tokens, followed by the same in reverse."""
    tokens = rng.integers(0, VOCABULARY, (count, HALF), dtype=np.int32)
    return np.concatenate([tokens, tokens[:, ::-1]], axis=1)


def init(key):
    keys = iter(jax.random.split(key, 3 + 3 * LAYERS))
    blocks = [
        {
            "qkv": common.init_mlp(next(keys), WIDTH, 3 * WIDTH),
            "out": common.init_mlp(next(keys), WIDTH, WIDTH),
            "mlp": common.init_mlp(next(keys), WIDTH, 2 * WIDTH, WIDTH),
        }
        for _ in range(LAYERS)
    ]
    return {
        "tokens": jax.random.normal(next(keys), (VOCABULARY, WIDTH)),
        "positions": jax.random.normal(next(keys), (2 * HALF, WIDTH)),
        "blocks": jax.tree.map(lambda *layers: jnp.stack(layers), *blocks),
        "head": common.init_mlp(next(keys), WIDTH, VOCABULARY),
    }


def transformer(params, tokens, method):
    """The logits of each next token, and the weights `[layer, batch, query, head, key]`."""

    def block(x, own):
        qkv = common.mlp(own["qkv"], jax.nn.standardize(x)).reshape(*tokens.shape, 3, HEADS, -1)
        query, key, value = jnp.unstack(qkv, axis=2)
        attended = rx.dot_product_attention(query, key, value, method=method, is_causal=True)
        x += common.mlp(own["out"], attended.reshape(x.shape))
        x += common.mlp(own["mlp"], jax.nn.standardize(x))

        # Attending to one-hot values reads out the weights. Training never computes this.
        one_hots = jnp.broadcast_to(jnp.eye(2 * HALF)[:, None], (*tokens.shape, 1, 2 * HALF))
        return x, rx.dot_product_attention(query, key, one_hots, method=method, is_causal=True)

    x = params["tokens"][tokens] + params["positions"]
    x, weights = jax.lax.scan(block, x, params["blocks"])
    return common.mlp(params["head"], jax.nn.standardize(x)), weights


def run(method, seed=0, steps=300):
    """The curve of held-out accuracy on the reversed half, and the held-out attention weights."""
    rng = np.random.default_rng(seed)
    training, held_out = sequences(rng, 4096), sequences(rng, 256)

    def predict(params, tokens):
        return transformer(params, tokens, method)[0][:, HALF - 1 : -1]

    def loss(params, tokens, key):
        logits = predict(params, tokens)
        return common.cross_entropy(logits, tokens[:, HALF:])

    init_key, train_key = jax.random.split(jax.random.key(seed))
    params, curve = common.train(
        loss,
        init(init_key),
        training,
        train_key,
        steps=steps,
        learning_rate=3e-3,
        evaluate=lambda params: (predict(params, held_out).argmax(-1) == held_out[:, HALF:]).mean(),
        label=method,
    )
    return curve, np.asarray(jax.jit(transformer, static_argnums=2)(params, held_out, method)[1])


def share_of_zeros(weights):
    """Among the keys that the causal mask leaves."""
    return np.mean(weights.swapaxes(2, 3)[..., np.tri(2 * HALF, dtype=bool)] == 0)


def plot(weights, path):
    """For one sequence, the head that looks most at the token to be copied. Zeros are blank."""
    from matplotlib.colors import LogNorm

    figure, panels = common.new_figure(len(weights))
    queries = np.arange(HALF, 2 * HALF - 1)
    for panel, (method, found) in zip(panels, weights.items(), strict=True):
        heads = found[:, 0].swapaxes(1, 2).reshape(-1, 2 * HALF, 2 * HALF)
        best = heads[heads[:, queries, 2 * HALF - 2 - queries].sum(axis=1).argmax()]
        image = panel.imshow(np.ma.masked_equal(best, 0), norm=LogNorm(1e-4, 1, clip=True))
        panel.set(
            title=f"{method}: {share_of_zeros(found):.0%} zeros", xlabel="key", ylabel="query"
        )
    figure.set_figwidth(10)
    figure.colorbar(image, ax=panels, label="weight")
    common.save(figure, path)


if __name__ == "__main__":
    args = common.command_line(__doc__, steps=300)
    print("Held-out accuracy on the reversed half during training")
    weights = {method: run(method, args.seed, args.steps)[1] for method in METHODS}
    for method, found in weights.items():
        print(f"{method:>16}: {share_of_zeros(found):.0%} of the visible weights are exactly zero")
    plot(weights, args.plots / "sparse_attention.png")
