"""Three models written with `jnp.argmax`, each beside the same model relaxed by hand."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from oracles import normal

import jax_relax as rx

# These tests compile many small programs, and run each once.
quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def best(scores):
    return jnp.argmax(scores, axis=-1)


def place_of(function, text):
    """`file.py:line` of the first line of `function` that holds `text`."""
    lines, start = inspect.getsourcelines(function)
    offset = next(n for n, line in enumerate(lines) if text in line)
    return f"{Path(inspect.getsourcefile(function)).name}:{start + offset}"


def channel_argmax(params, images, by_hand=False):
    logits = jax.lax.conv(images, params["segmenter"], (1, 1), "SAME")
    if by_hand:
        labels = rx.argmax(logits, axis=1, keepdims=True)
    else:
        labels = jnp.argmax(logits, axis=1, keepdims=True)
    return jnp.mean(jnp.tanh(labels.transpose(0, 2, 3, 1).astype(float) @ params["head"]) ** 2)


def pointer_decoder(params, inputs, mask, by_hand=False):
    memory = jnp.tanh(inputs @ params["encoder"])

    def step(state, _):
        hidden, cell = state
        scores = jnp.tanh(memory @ params["keys"] + (hidden @ params["query"])[:, None]).sum(-1)
        if by_hand:
            row = rx.gather(memory, scores, where=mask)
        else:
            best = jnp.argmax(jnp.where(mask, scores, -jnp.inf), axis=-1)
            row = memory[jnp.arange(len(memory)), best]
        i, f, g, o = jnp.split(jnp.concatenate([row, hidden], -1) @ params["lstm"], 4, axis=-1)
        cell = jax.nn.sigmoid(f) * cell + jax.nn.sigmoid(i) * jnp.tanh(g)
        hidden = jax.nn.sigmoid(o) * jnp.tanh(cell)
        return (hidden, cell), hidden

    return jnp.sum(jax.lax.scan(step, (jnp.ones((3, 4)),) * 2, length=3)[1] ** 2)


def edge_types(params, nodes, by_hand=False):
    logits = jnp.tanh(nodes[:, :, None] - 2 * nodes[:, None]) @ params["edges"]
    if by_hand:
        types, labels = rx.one_hot(logits), rx.argmax(logits)
    else:
        labels = jnp.argmax(logits, axis=-1)
        types = jax.nn.one_hot(labels, 3)
    messages = jnp.einsum("bijc,bjd,cde->bie", types, nodes, params["messages"])
    return jnp.mean(jnp.tanh(messages) ** 2) + jnp.mean(jnp.sin(0.5 * labels))


class Story(NamedTuple):
    loss: Callable
    params: dict
    data: tuple
    cut_off: list[str]


STORIES = {
    "channel argmax": Story(
        channel_argmax,
        {"segmenter": normal(0, 3, 2, 3, 3) / 3, "head": normal(1, 1, 4)},
        (normal(2, 2, 2, 5, 6),),
        ["['segmenter']"],
    ),
    "pointer decoder": Story(
        pointer_decoder,
        {
            "encoder": normal(0, 2, 4),
            "keys": normal(1, 4, 6),
            "query": normal(2, 4, 6),
            "lstm": normal(3, 8, 16),
        },
        (normal(4, 3, 5, 2), np.arange(5) < np.array([[5], [2], [4]])),
        ["['keys']", "['query']"],
    ),
    "edge types": Story(
        edge_types,
        {"edges": normal(0, 2, 3), "messages": normal(1, 3, 2, 2) / 3},
        (normal(2, 2, 4, 2),),
        ["['edges']"],
    ),
}
