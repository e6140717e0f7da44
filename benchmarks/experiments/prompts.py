"""Searches for the prompt of `examples/hard_prompt.py` with each method, on three seeds.

It prints the best loss per token of any prompt that a search met. It downloads distilgpt2.
"""

import argparse
import functools

import gpt2
import hard_prompt
import jax
import jax.numpy as jnp
import numpy as np

STEPS = 150
METHODS_AND_RATES = [
    ("softmax", 0.1),
    ("softmax", 0.3),
    ("entmax15", 0.1),
    ("gumbel_softmax", 0.3),
    ("gumbel_rao", 0.3),
    ("categorical", 0.3),
    ("reinmax", 0.3),
]


def leave_one_out(losses, log_probabilities):
    """Its gradient is that of `rx.expectation`, which would not say which sample was best."""
    advantages = jax.lax.stop_gradient(losses - losses.mean()) / (len(losses) - 1)
    return losses.mean() + advantages @ log_probabilities


def with_score_function(weights, sentence, key, steps, learning_rate):
    table = weights["wte.weight"]

    def loss(logits, key):
        samples = jax.random.categorical(key, logits, shape=(4, len(logits)))
        losses = jax.vmap(lambda x: hard_prompt.sentence_loss(weights, table[x], sentence))(samples)
        each = jax.nn.log_softmax(logits)[jnp.arange(len(logits)), samples]
        objective = leave_one_out(losses, each.sum(axis=-1))
        # The value is the best sample's, and the gradient that of the objective.
        return losses.min() + objective - jax.lax.stop_gradient(objective), samples[losses.argmin()]

    logits = jnp.zeros((hard_prompt.PROMPT_LENGTH, len(table)))
    return hard_prompt.search(loss, logits, key, steps, learning_rate)


def searches():
    yield "random search", hard_prompt.random_search
    for name, rate in METHODS_AND_RATES:
        gather = functools.partial(hard_prompt.with_gather, method=name, learning_rate=rate)
        yield f"{name}, rate {rate}", gather
    yield "expectation, rate 0.3", functools.partial(with_score_function, learning_rate=0.3)
    for temperature in (None, 1, 3, 100):
        lookup = functools.partial(hard_prompt.with_lookup, temperature=temperature)
        yield f"lookup, temperature {temperature or 'auto'}", lookup


def main():
    every = dict(searches())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=every, default=list(every), metavar="ROW")
    names = parser.parse_args().only
    weights, tokenizer = gpt2.load()
    sentence = np.array(tokenizer.encode(hard_prompt.SENTENCE).ids)
    keys = jax.vmap(jax.random.key)(np.arange(3))
    print("| Search | First loss | Best loss | Each seed |\n|---|---|---|---|")
    for name in names:
        run = jax.vmap(functools.partial(every[name], steps=STEPS), (None, None, 0))
        best = np.asarray(jax.jit(run)(weights, sentence, keys)[1])
        each = ", ".join(f"{loss:.2f}" for loss in best[:, -1])
        print(
            f"| {name} | {best[:, 0].mean():.2f} | {best[:, -1].mean():.2f} | {each} |", flush=True
        )


if __name__ == "__main__":
    main()
