"""Flax Linen modules over the functions of `jax_relax`."""

from jax_relax._layers.quantizers.codes import QuantizerOutput
from jax_relax._layers.routing import RouterOutput
from jax_relax.linen._attention import attention_fn
from jax_relax.linen._gates import Gate, HardConcrete
from jax_relax.linen._quantizer import ResidualQuantizer, ScalarQuantizer, VectorQuantizer
from jax_relax.linen._router import TopKRouter
from jax_relax.linen._selection import Argmax, Gather, OneHot

__all__ = [
    "Argmax",
    "Gate",
    "Gather",
    "HardConcrete",
    "OneHot",
    "QuantizerOutput",
    "ResidualQuantizer",
    "RouterOutput",
    "ScalarQuantizer",
    "TopKRouter",
    "VectorQuantizer",
    "attention_fn",
]
