"""The prompt example on a tiny GPT-2 with random weights, so that nothing is downloaded."""

import re
import types

import gpt2
import hard_prompt
import jax
import numpy as np
import pytest
from checking import assert_close
from scipy.special import log_softmax, softmax

WIDTH, TOKENS, DEPTH = 2 * gpt2.HEAD_WIDTH, 30, 2


@pytest.fixture(scope="module")
def weights():
    shapes = {"wte.weight": (TOKENS, WIDTH), "wpe.weight": (20, WIDTH)}
    layers = {"ln_1": (1,), "attn.c_attn": (1, 3), "attn.c_proj": (1, 1)}
    layers |= {"ln_2": (1,), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    layers = {f"h.{depth}.{name}": layers[name] for depth in range(DEPTH) for name in layers}
    for name, multiples in {**layers, "ln_f": (1,)}.items():
        shape = tuple(WIDTH * multiple for multiple in multiples)
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    rng = np.random.default_rng(0)
    scales = {name: 1.0 if re.search(r"ln_.\.weight", name) else 0.1 for name in shapes}
    return {name: np.float32(rng.normal(0, scales[name], shapes[name])) for name in shapes}


def next_logits(weights, tokens):
    """In float64, one position and one head at a time."""

    def normed(name, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * weights[name + ".weight"] + weights[name + ".bias"]

    def affine(name, x):
        return x @ weights[name + ".weight"] + weights[name + ".bias"]

    x = np.float64(weights["wte.weight"][tokens]) + weights["wpe.weight"][: len(tokens)]
    for block in (f"h.{depth}." for depth in range(DEPTH)):
        q, k, v = np.split(affine(block + "attn.c_attn", normed(block + "ln_1", x)), 3, axis=1)
        mixed = np.zeros_like(x)
        for t in range(len(x)):
            for head in (slice(0, 64), slice(64, 128)):
                mixed[t, head] = softmax(k[: t + 1, head] @ q[t, head] / 8) @ v[: t + 1, head]
        x = x + affine(block + "attn.c_proj", mixed)
        h = affine(block + "mlp.c_fc", normed(block + "ln_2", x))
        h = h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3)))
        x = x + affine(block + "mlp.c_proj", h)
    return weights["wte.weight"] @ normed("ln_f", x[-1])


def loss_by_oracle(weights, prompt, sentence):
    each = [
        log_softmax(next_logits(weights, [*prompt, *sentence[:n]]))[token]
        for n, token in enumerate(sentence)
    ]
    return -np.mean(each)


def test_the_forward_pass(weights):
    tokens = [3, 1, 4, 1, 5]
    found = jax.jit(gpt2.next_token_logits)(weights, weights["wte.weight"][tokens])
    assert_close(found, [next_logits(weights, tokens[: n + 1]) for n in range(5)], 1e-4)


def test_the_script_prints_its_prompts_with_their_losses(weights, tmp_path, capsys):
    sentence = [7, 2, 9]
    tokenizer = types.SimpleNamespace(
        encode=lambda text: types.SimpleNamespace(ids=sentence),
        decode=lambda ids: " ".join(map(str, ids)),
    )
    args = types.SimpleNamespace(seed=0, steps=30, plots=tmp_path)
    hard_prompt.main(jax.device_put(weights), tokenizer, args)
    printed = capsys.readouterr().out
    found = re.findall(r"token (\S+) at first, (\S+) at best\n(.*)\n(.*)", printed)
    assert len(found) == 3 and (tmp_path / "hard_prompt.png").exists()
    for first, best, *texts in found:
        prompt, said = ([int(token) for token in re.findall(r"\d+", text)] for text in texts)
        assert len(prompt) == 8 and float(best) < float(first)
        assert abs(float(best) - loss_by_oracle(weights, prompt, sentence)) < 0.006
        assert said == [next_logits(weights, prompt + said[:n]).argmax() for n in range(3)]
    by_chance, *learned = (float(best) for _, best, *_ in found)
    assert max(learned) < by_chance
