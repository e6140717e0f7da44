"""Runs a program as it stands, and adds up the log-probabilities of its samples."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core import rules
from jax_relax._transforms.expectation.samples import Sample
from jax_relax._transforms.relax import guards
from jax_relax._transforms.tracing import graph, jaxprs
from jax_relax._transforms.tracing.graph import Arrays, Block, Step


class Scorer:
    """Opens the calls, loops and branches that hold a sample or a pole."""

    def __init__(
        self, samples: dict[Step, Sample], poles: dict[Step, list[bool]], dtype: Any
    ) -> None:
        self.samples, self.poles, self.dtype = samples, poles, dtype
        parameters = (sample.parameters for sample in samples.values())
        self.opened = graph.to_open([*samples, *poles], parameters)

    def run(self, block: Block, arrays: Arrays) -> Array:
        """Computes the values of a block, and returns the log-probability of all that it drew."""
        total = jnp.zeros((), self.dtype)
        for step in block.steps:
            args = [arrays[value] for value in step.inputs]
            if step in self.opened and step.name in graph.CALLS:
                total += self.run(step.blocks[0], arrays)
                continue
            if step in self.opened:
                results, part = self._control_flow(step, args, arrays)
                total += part
            elif step in self.poles:
                with jaxprs.context(step.eqn):
                    results = [guards.without_poles(step, args, self.poles[step])]
            else:
                # So that `diagnose` and `relax` see that a sample is taken care of.
                results = step.bind(*(lax.stop_gradient(args) if step in self.samples else args))
            arrays.update(zip(step.outputs, results, strict=True))
            if sample := self.samples.get(step):
                with jaxprs.context(step.eqn):
                    terms = sample.log_probability(
                        arrays[sample.parameters], arrays[sample.outcome]
                    )
                    total += terms.sum().astype(self.dtype)
        return total

    def _control_flow(self, step: Step, args: list[Any], arrays: Arrays) -> tuple[list[Any], Array]:
        def call(block: Block, inputs: Any = ()) -> tuple[list[Any], Array]:
            inner = Arrays(arrays)
            inner.update(inputs)
            total = self.run(block, inner)
            return [inner[value] for value in block.outputs], total

        def branch(block: Block) -> tuple[list[Any], Array]:
            results, total = call(block)
            # Under `shard_map`, a branch without samples must vary over the same devices.
            return results, rules.batched_like(total, args)

        if step.name == "cond":
            return lax.switch(args[0], [functools.partial(branch, block) for block in step.blocks])
        (block,) = step.blocks
        if step.name == "checkpoint":
            return jaxprs.checkpointed(step.params, functools.partial(call, block))()
        start, stop = graph.carry_span(step)

        def body(carry: list[Any], xs: list[Any]) -> tuple[list[Any], Any]:
            results, total = call(block, zip(block.inputs[start:], carry + xs, strict=True))
            return results[: len(carry)], (results[len(carry) :], total)

        options = graph.scan_options(step)
        carry, (ys, totals) = lax.scan(body, args[start:stop], args[stop:], **options)
        return carry + ys, totals.sum()
