"""Times peer implementations of one computation, interleaved, after checking that they agree."""

import dataclasses
import functools
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

ROUNDS = 9
SECONDS_PER_SAMPLE = 0.02


def value_and_gradient(function, inputs, cotangent, barrier=True):
    """The cotangent waits for the value, as in a network, so XLA cannot merge the two passes."""
    value, pullback = jax.vjp(function, *inputs)
    if barrier:
        value, cotangent = jax.lax.optimization_barrier((value, cotangent))
    return [value, *pullback(cotangent)]


@dataclasses.dataclass
class Entrant:
    """`run()` starts the computation and returns its arrays; `wait` blocks until they are ready."""

    run: Callable
    wait: Callable = jax.block_until_ready
    to_numpy: Callable = lambda x: np.asarray(x, np.float32)
    compile_s: float | None = None
    temporary_mib: float | None = None


@dataclasses.dataclass(frozen=True)
class Jax:
    """A JAX function's value, and its gradient for every input unless there is no cotangent."""

    function: Callable
    mass_only: bool = False
    jit: bool = True
    is_compared: bool = True
    forward_only: bool = False

    def step(self, inputs, cotangent):
        if cotangent is None or self.forward_only:
            return [self.function(*inputs)]
        return value_and_gradient(self.function, inputs, cotangent, barrier=self.jit)

    def enter(self, inputs, cotangent):
        if not self.jit:
            return Entrant(lambda: self.step(inputs, cotangent))
        types = jax.tree.map(jax.typeof, (tuple(inputs), cotangent))
        compiled, compile_s = _compile(self, types)
        memory = compiled.memory_analysis().temp_size_in_bytes / 2**20
        run = functools.partial(compiled, tuple(inputs), cotangent)
        return Entrant(run, compile_s=compile_s, temporary_mib=memory)


@functools.cache
def _compile(peer, types):
    start = time.perf_counter()
    compiled = jax.jit(peer.step).lower(*types).compile()
    return compiled, time.perf_counter() - start


@dataclasses.dataclass(frozen=True)
class Torch:
    """The same for an eager PyTorch function, on the kind of device that JAX is using."""

    function: Callable
    mass_only: bool = False
    is_compared: bool = True
    swap_axes: tuple = (0, 0)  # Between its layout and ours, and not timed.

    def enter(self, inputs, cotangent):
        import torch

        device = "cuda" if jax.default_backend() == "gpu" else "cpu"

        def convert(x):
            own = np.ascontiguousarray(np.float32(x).swapaxes(*self.swap_axes))
            return torch.tensor(own, device=device).to(getattr(torch, x.dtype.name))

        inputs, cotangent = [convert(x).requires_grad_() for x in inputs], convert(cotangent)

        def run():
            value = self.function(*inputs)
            return [value, *torch.autograd.grad(value, inputs, cotangent)]

        wait = (lambda _: torch.cuda.synchronize()) if device == "cuda" else (lambda _: None)
        return Entrant(
            run, wait, lambda x: x.detach().float().cpu().numpy().swapaxes(*self.swap_axes)
        )


def race(peers, inputs, cotangent):
    """A result for each peer. The first is the reference that the others must agree with."""
    entrants, results, reference = {}, {}, None
    for name, peer in peers.items():
        if peer is None:
            results[name] = {"note": "too large"}
            continue
        try:
            entrant = peer.enter(inputs, cotangent)
            outputs = [entrant.to_numpy(x) for x in entrant.run()]
        except (TypeError, ValueError, RuntimeError) as error:
            if reference is None:
                raise
            results[name] = {"note": "fails", "error": str(error)[:200]}
            continue
        reference = reference or outputs
        if not peer.is_compared or _agree(outputs, reference, inputs[0].dtype, peer.mass_only):
            entrants[name] = entrant
        else:
            results[name] = {"note": "differs"}
    for name, seconds in _interleave(entrants).items():
        entrant = entrants[name]
        results[name] = {
            "ms": 1e3 * seconds,
            "compile_s": entrant.compile_s,
            "temporary_mib": entrant.temporary_mib,
        }
    return {name: results[name] for name in peers}


def _agree(outputs, reference, dtype, mass_only):
    norm = np.linalg.norm
    if mass_only:
        # With other noise, or another map as a yardstick, only each row's mass is comparable.
        masses = (x[0].sum(axis=-1) for x in (outputs, reference))
        return np.allclose(*masses, atol=0.02) and all(np.isfinite(x).all() for x in outputs)
    # A gradient is allowed more: rounding moves a few classes across the edge of the support.
    tolerances = [0.05, 0.2, 0.2, 0.2] if dtype == jnp.bfloat16 else [2e-3, 0.02, 0.02, 0.02]
    return all(
        norm(x - expected) <= tolerance * norm(expected)
        for x, expected, tolerance in zip(outputs, reference, tolerances, strict=False)
    )


def _sample(entrant, calls):
    # Untimed: the peer before has left the caches cold, and PyTorch's threads spinning.
    time.sleep(SECONDS_PER_SAMPLE)
    entrant.wait(entrant.run())
    start = time.perf_counter()
    for call in range(1, calls + 1):
        outputs = entrant.run()
        # On an accelerator the calls queue, as in training, which hides the time to launch them.
        if call == calls or jax.default_backend() == "cpu":
            entrant.wait(outputs)
        del outputs
    return (time.perf_counter() - start) / calls


def _interleave(entrants):
    """The median seconds per call, taking turns so that any drift in the machine is shared."""
    once = {name: _sample(entrant, 1) for name, entrant in entrants.items()}
    calls = {name: max(1, round(SECONDS_PER_SAMPLE / s)) for name, s in once.items()}
    samples = [
        [_sample(entrant, calls[name]) for name, entrant in entrants.items()] for _ in range(ROUNDS)
    ]
    return dict(zip(entrants, np.median(samples, axis=0), strict=True))
