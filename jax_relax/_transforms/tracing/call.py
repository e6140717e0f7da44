"""Traces one call of a function, leaving as much as possible as the caller gave it."""

import contextlib
import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_relax._core.runtime.jax_internals import without_scan3
from jax_relax._transforms.graph import jaxprs
from jax_relax._transforms.graph.program import Program, Value
from jax_relax._transforms.tracing.arguments import Arguments, Leaf
from jax_relax._transforms.tracing.unfold import unfold


@dataclasses.dataclass(frozen=True)
class Trace:
    """A traced call.

    Attributes:
        jaxpr: As JAX traced it.
        program: Its inputs are `inputs`. Other arrays are constants, and may be tracers.
        inputs: The leaves that were made abstract.
        result: What the function returned, with a `Value` for each traced array.
        changes: The NNX variables that it changed, in the same form, for `arguments.update`.
        arguments: The positional arguments, the keyword arguments, and the function's own object.
        function: The one that was traced.
    """

    jaxpr: Any
    program: Program
    inputs: list[Leaf]
    result: Any
    changes: dict[Any, Any]
    arguments: Arguments
    function: Callable[..., Any]

    @property
    def groups(self) -> list[list[Value]]:
        """The outputs. Those of the `aux` in `(loss, aux)` come apart, since they train nothing."""
        match self.result:
            case (Value(shape=(), is_inexact=True) as loss, aux):
                return [[loss], values_in(aux)]
        return [values_in(self.result)]

    def replay(self, *inputs: Any) -> dict[Value, Any]:
        """Runs the jaxpr unchanged, and returns the contents of its outputs."""
        results = jax.core.eval_jaxpr(self.jaxpr.jaxpr, self.jaxpr.consts, *inputs)
        return dict(zip(self.program.main.outputs, results, strict=True))

    def traced_floats(self) -> dict[Value, str]:
        """The closed-over values that could be differentiated, and their names."""
        names = {id(leaf.value): self.name_of(leaf) for leaf in self.arguments.leaves}
        return {
            value: names.get(id(value.constant), "a closed-over array")
            for value in self.program.constants
            if value.is_inexact and is_traced(value.constant)
        }

    def name_of(self, leaf: Leaf) -> str:
        """The name of the leaf's argument, and its path."""
        count = self.arguments.count - 2
        if leaf.argument >= count:
            return ("kwargs", "self")[leaf.argument - count] + leaf.path
        try:
            parameters = list(inspect.signature(self.function).parameters.values())
        except ValueError:
            parameters = []
        names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        names += [f"args[{position}]" for position in range(len(names), count)]
        return names[leaf.argument] + leaf.path


def trace(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    is_input: Callable[[Leaf], bool] = lambda _: False,
    *,
    is_eager: bool = False,
) -> Trace:
    """Traces `fn(*args, **kwargs)`. Flags, sizes and NumPy arrays stay usable in Python.

    If the call `is_eager`, a replay has the very bits that `fn` would have outside `jit`.
    """
    # A model may come as the function itself, or as the object of a bound method.
    function, receiver = (fn.__func__, fn.__self__) if inspect.ismethod(fn) else (_call, fn)
    arguments = Arguments([*args, kwargs, receiver])
    _check_outside_linen(arguments.leaves)
    chosen = [n for n, leaf in enumerate(arguments.leaves) if is_input(leaf)]
    given = [leaf.value for leaf in arguments.leaves]
    returned: list[Any] = []
    structure: Any = None

    def flat_call(*inputs: Any) -> list[Any]:
        nonlocal returned, structure
        replaced = dict(zip(chosen, inputs, strict=True))
        values = [replaced.get(n, value) for n, value in enumerate(given)]
        (*args, kwargs, receiver), copies = arguments.rebuild(values)
        with jaxprs.keeping_calls() if is_eager else contextlib.nullcontext():
            result = function(receiver, *args, **kwargs)
        leaves, structure = jax.tree.flatten((result, arguments.changes(copies, values)))
        returned = [None if isinstance(leaf, jax.core.Tracer) else leaf for leaf in leaves]
        return [leaf for leaf in leaves if isinstance(leaf, jax.core.Tracer)]

    inputs = [arguments.leaves[n] for n in chosen]
    examples = [leaf.value for leaf in inputs]

    def jaxpr_of_call() -> Any:
        with without_scan3(), _haiku_unchanged():
            return jax.make_jaxpr(flat_call)(*examples)

    try:
        jaxpr = jaxpr_of_call()
    except jax.errors.TracerArrayConversionError:
        # A NumPy array cannot be indexed by a tracer. As a JAX array it can, and is still concrete.
        given = list(map(_on_device, given))
        jaxpr = jaxpr_of_call()
    program = unfold(jaxpr)
    outputs = iter(program.main.outputs)
    result, changes = jax.tree.unflatten(
        structure, [next(outputs) if leaf is None else leaf for leaf in returned]
    )
    return Trace(jaxpr, program, inputs, result, changes, arguments, fn)


def values_in(tree: Any) -> list[Value]:
    """The traced arrays of `Trace.result`, or of a part of it."""
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, Value)]


def is_traced(tree: Any) -> bool:
    """Whether any leaf is under a JAX transformation."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def check_function(transform: str, fn: Any) -> None:
    """Refuses the result of a call in place of the function."""
    if not callable(fn):
        raise TypeError(
            f"fn must be a function, got {type(fn).__name__}. "
            f"Pass {transform} the function itself, not its result."
        )


def _check_outside_linen(leaves: list[Leaf]) -> None:
    """A Linen module that is being initialised would keep our tracers as its variables."""
    linen: Any = sys.modules.get("flax.linen")
    for module in (leaf.value for leaf in leaves):
        if linen and isinstance(module, linen.Module) and module.scope and module.is_initializing():
            raise ValueError(
                f"A function cannot be traced from inside the Linen module {type(module).__name__}"
                ", whose variables it would corrupt. Pass model.apply, or the loss that calls it."
            )


@contextlib.contextmanager
def _haiku_unchanged() -> Iterator[None]:
    """Inside `hk.transform`, new parameters, state and keys would keep our tracers too."""

    def variables() -> list[Any]:
        hk: Any = sys.modules.get("haiku")
        with contextlib.suppress(ValueError):  # Raised outside a transform.
            getters = (
                (hk.get_params, hk.get_current_state, hk.maybe_get_rng_sequence_state) if hk else ()
            )
            return jax.tree.leaves([get() for get in getters])
        return []

    before = variables()
    yield
    if set(map(id, variables())) != set(map(id, before)):
        raise ValueError(
            "A function that makes parameters, sets state or draws keys cannot be traced from "
            "inside hk.transform. Wrap the transformed function's apply, or the loss that calls it."
        )


def _on_device(x: Any) -> Any:
    if not isinstance(x, np.ndarray) or x.dtype.kind in "OSU":
        return x
    with jax.ensure_compile_time_eval():
        return jnp.asarray(x)


def _call(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return fn(*args, **kwargs)
