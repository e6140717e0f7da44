"""GPT-2's forward pass, from token embeddings, and the published weights of distilgpt2."""

import itertools

import jax
import jax.numpy as jnp

REPOSITORY = "distilbert/distilgpt2"
HEAD_WIDTH = 64


def load():
    """The weights and the tokenizer. The first call downloads 350 MB from Hugging Face."""
    from huggingface_hub import hf_hub_download
    from safetensors.flax import load_file
    from tokenizers import Tokenizer

    stored = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    weights = {name.removeprefix("transformer."): array for name, array in stored.items()}
    return weights, Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()


def linear(weights, name, x):
    return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]


def layer_norm(weights, name, x):
    x = jax.nn.standardize(x, epsilon=1e-5)
    return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def attention(weights, name, x):
    heads = linear(weights, f"{name}.c_attn", x).reshape(len(x), 3, -1, HEAD_WIDTH)
    mixed = jax.nn.dot_product_attention(*jnp.unstack(heads, axis=1), is_causal=True)
    return linear(weights, f"{name}.c_proj", mixed.reshape(x.shape))


def mlp(weights, name, x):
    return linear(weights, f"{name}.c_proj", jax.nn.gelu(linear(weights, f"{name}.c_fc", x)))


def residual_stream(weights, embeddings, depth=None):
    """For embeddings `[T, D]`, the vectors after `depth` blocks, or after them all."""
    x = embeddings + weights["wpe.weight"][: len(embeddings)]
    names = itertools.islice((f"h.{index}" for index in itertools.count()), depth)
    for block in itertools.takewhile(lambda name: f"{name}.ln_1.weight" in weights, names):
        x += attention(weights, f"{block}.attn", layer_norm(weights, f"{block}.ln_1", x))
        x += mlp(weights, f"{block}.mlp", layer_norm(weights, f"{block}.ln_2", x))
    return x


def next_token_logits(weights, embeddings, start=0):
    """For embeddings `[T, D]`, the logits of the token after each position from `start` on."""
    x = residual_stream(weights, embeddings)
    return jnp.inner(layer_norm(weights, "ln_f", x[start:]), weights["wte.weight"])


@jax.jit(static_argnames="length")
def continuation(weights, prompt, length):
    """The `length` tokens after the prompt, each the most likely one in turn."""

    def extend(position, tokens):
        logits = next_token_logits(weights, weights["wte.weight"][tokens])
        return tokens.at[position].set(logits[position - 1].argmax())

    tokens = jnp.pad(prompt, (0, length))
    return jax.lax.fori_loop(len(prompt), len(tokens), extend, tokens)[len(prompt) :]
