"""Times the value and gradient of soft-DTW and of a CRF's log-partition, beside their peers.

The `bench` extra has the peers, OTT and pytorch-crf. One that is not installed is left out.
"""

import argparse
from importlib.util import find_spec

import jax
import jax.numpy as jnp
import numpy as np

import jax_relax as rx
from benchmarks.timings import timing
from benchmarks.timings.timing import Jax, Torch

BATCH, STATES, FEATURES = 32, 32, 8


def distances(x, y):
    """Squared, in the form that OTT computes them."""
    return (x**2).sum(-1)[:, None] + (y**2).sum(-1) - 2 * x @ y.T


def soft_dtw(x, y, band=None):
    return -rx.align(-jax.vmap(distances)(x, y), band=band, hard=False).score


def ott_soft_dtw(x, y):
    from ott.geometry.costs import SoftDTW

    return jax.vmap(SoftDTW(gamma=1.0))(x, y)


def log_partition(emissions, transitions):
    return rx.viterbi(emissions, transitions, hard=False).score


def torch_log_partition(emissions, transitions):
    """The part of pytorch-crf's loss that does not read the gold path."""
    import torch
    import torchcrf

    crf = torchcrf.CRF(STATES).to(emissions.device)
    del crf.transitions
    crf.transitions = transitions
    crf.start_transitions.data.zero_(), crf.end_transitions.data.zero_()
    steps_first = emissions.transpose(0, 1)
    mask = torch.ones(steps_first.shape[:2], dtype=torch.bool, device=emissions.device)
    return crf._compute_normalizer(steps_first, mask)


def cases():
    """Each case's name, peers and inputs' shapes."""
    warping = {"ours": Jax(soft_dtw)} | ({"OTT": Jax(ott_soft_dtw)} if find_spec("ott") else {})
    # The long cases have smaller batches, to keep the run short.
    for batch, length in (BATCH, 256), (1, 2560):
        banded = Jax(lambda x, y, band=length // 10: soft_dtw(x, y, band), is_compared=False)
        peers = warping | {"ours, band of a tenth": banded}
        yield f"soft-DTW, {batch} x {length} x {length}", peers, [(batch, length, FEATURES)] * 2
    chain = {"ours": Jax(log_partition)}
    chain |= {"pytorch-crf": Torch(torch_log_partition)} if find_spec("torchcrf") else {}
    for batch, steps in (BATCH, 256), (2, 2560):
        shapes = [(batch, steps, STATES), (STATES, STATES)]
        yield f"CRF, {batch} x {steps} steps of {STATES} states", chain, shapes


def cell(result, field, form):
    return "" if result.get(field) is None else format(result[field], form)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    timing.ROUNDS = parser.parse_args().rounds
    rng = np.random.default_rng(0)
    print("| Case | Library | Milliseconds | Seconds to compile | MiB of temporaries |")
    print("|---|---|---|---|---|")
    for case, peers, shapes in cases():
        inputs = [jnp.asarray(rng.normal(size=shape), "float32") for shape in shapes]
        for name, result in timing.race(peers, inputs, jnp.ones(len(inputs[0]))).items():
            time = result.get("note") or cell(result, "ms", ".0f")
            others = cell(result, "compile_s", ".1f"), cell(result, "temporary_mib", ".0f")
            print(f"| {case} | {name} | {time} | {' | '.join(others)} |", flush=True)


if __name__ == "__main__":
    main()
