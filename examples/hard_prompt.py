"""Learn 8 tokens after which distilgpt2 is more likely to say a given sentence.

The model is frozen, and sees only real tokens, out of 50,257. `rx.gather` learns a logit for each
of them. `rx.lookup` learns a vector and takes the nearest token.

It needs `pip install ".[prompt]"`, and downloads the model.
"""

import common
import gpt2
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_relax as rx

SENTENCE = " The quick brown fox jumps over the lazy dog."
PROMPT_LENGTH = 8


def sentence_loss(weights, prompt, sentence):
    """The cross-entropy per token of the sentence, after a prompt of embeddings."""
    embeddings = jnp.concatenate([prompt, weights["wte.weight"][sentence[:-1]]])
    logits = gpt2.next_token_logits(weights, embeddings, start=len(prompt) - 1)
    return common.cross_entropy(logits, sentence)


def search(loss, params, key, steps, learning_rate=0.1):
    """Runs Adam on `loss(params, key)`, which returns its prompt's tokens too.

    Returns the best prompt that it met, and the best loss up to each step.
    """
    optimizer = optax.adam(learning_rate)

    def update(carry, key):
        params, state = carry
        result, grads = jax.value_and_grad(loss, has_aux=True)(params, key)
        updates, state = optimizer.update(grads, state)
        return (optax.apply_updates(params, updates), state), result

    start = params, optimizer.init(params)
    losses, prompts = jax.lax.scan(update, start, jax.random.split(key, steps))[1]
    return prompts[losses.argmin()], jax.lax.cummin(losses)


def random_search(weights, sentence, key, steps):
    table = weights["wte.weight"]

    def loss(_, key):
        tokens = jax.random.randint(key, (PROMPT_LENGTH,), 0, len(table))
        return sentence_loss(weights, table[tokens], sentence), tokens

    return search(loss, (), key, steps)


def with_gather(weights, sentence, key, steps, method="softmax", learning_rate=0.1):
    table, (init_key, key) = weights["wte.weight"], jax.random.split(key)

    def loss(logits, key):
        prompt, tokens = rx.gather((table, jnp.arange(len(table))), logits, method=method, key=key)
        return sentence_loss(weights, prompt, sentence), tokens

    # Nearly equal, so that any token can take the lead in a few steps.
    logits = 0.01 * jax.random.normal(init_key, (PROMPT_LENGTH, len(table)))
    return search(loss, logits, key, steps, learning_rate)


def with_lookup(weights, sentence, key, steps, temperature=None):
    table, (init_key, key) = weights["wte.weight"], jax.random.split(key)
    vectors = jax.random.choice(init_key, table, (PROMPT_LENGTH,))

    def loss(vectors, _):
        values = table, jnp.arange(len(table))
        prompt, tokens = rx.lookup(vectors, table, values, score="l2", temperature=temperature)
        return sentence_loss(weights, prompt, sentence), tokens

    return search(loss, vectors, key, steps)


def main(weights, tokenizer, args):
    sentence, curves = np.array(tokenizer.encode(SENTENCE).ids), {}
    variants = {"random search": random_search, "rx.gather": with_gather, "rx.lookup": with_lookup}
    for variant, run in variants.items():
        # As an argument, the weights stay out of the compiled code.
        compiled = jax.jit(run, static_argnames="steps")
        prompt, best = compiled(weights, sentence, jax.random.key(args.seed), args.steps)
        said = gpt2.continuation(weights, prompt, len(sentence))
        print(f"{variant}: loss per token {best[0]:.2f} at first, {best[-1]:.2f} at best")
        print(f"  tokens:       {[tokenizer.decode([token]) for token in prompt.tolist()]}")
        print(f"  continuation: {tokenizer.decode(said.tolist())!r}")
        curves[variant] = list(enumerate(best.tolist()))
    common.save_curves(curves, "best loss per token", args.plots / "hard_prompt.png")


if __name__ == "__main__":
    args = common.command_line(__doc__, steps=150)
    main(*gpt2.load(), args)
