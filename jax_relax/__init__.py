"""Differentiable argmax, one-hot, gather, gates, rounding, sorting and solvers for JAX."""

from importlib import import_module as _import_module

from jax_relax._attention.dot_product import dot_product_attention
from jax_relax._core.rows import Rows
from jax_relax._elementwise.comparisons import (
    greater,
    greater_equal,
    less,
    less_equal,
    sign,
)
from jax_relax._elementwise.digitize import digitize
from jax_relax._elementwise.gate import gate
from jax_relax._elementwise.hard_concrete import hard_concrete, hard_concrete_l0
from jax_relax._elementwise.quantize import quantize
from jax_relax._elementwise.rounding import ceil, floor, round
from jax_relax._elementwise.where import where
from jax_relax._layers.quantizers.kmeans import kmeans_init
from jax_relax._losses.densities import gumbel_softmax_log_prob, log_gumbel_softmax
from jax_relax._losses.fenchel_young import entmax_loss, sparsemax_loss
from jax_relax._methods.categorical import Categorical
from jax_relax._methods.entmax import Entmax
from jax_relax._methods.gumbel import Gumbel
from jax_relax._methods.gumbel_rao import GumbelRao
from jax_relax._methods.perturbed import Perturbed
from jax_relax._methods.protocol import Method
from jax_relax._methods.reinmax import ReinMax
from jax_relax._methods.softmax import Softmax
from jax_relax._methods.sparsemax import Sparsemax
from jax_relax._order.match import match
from jax_relax._order.quantile import median, quantile
from jax_relax._order.rank import rank
from jax_relax._order.solver import through_solver
from jax_relax._order.sort import permutation_matrix, sort, sort_by
from jax_relax._selection.argmax import argmax, argmin
from jax_relax._selection.gather import gather
from jax_relax._selection.lookup import lookup
from jax_relax._selection.one_hot import one_hot
from jax_relax._selection.simplex import entmax, gumbel_softmax, softmax, sparsemax
from jax_relax._selection.switch import switch
from jax_relax._selection.take import take
from jax_relax._selection.top_k import gather_top_k, k_hot
from jax_relax._structures.align import align
from jax_relax._structures.choose import Structure
from jax_relax._structures.program import dynamic_program
from jax_relax._structures.span import Span, span
from jax_relax._structures.subset import subset
from jax_relax._structures.viterbi import viterbi
from jax_relax._transforms.compare_methods import compare_methods
from jax_relax._transforms.custom_gradient import custom_gradient
from jax_relax._transforms.diagnose import diagnose
from jax_relax._transforms.expectation import expectation
from jax_relax._transforms.relax import relax
from jax_relax._transforms.straight_through import straight_through

__version__ = "0.3.0"

__all__ = [
    "Categorical",
    "Entmax",
    "Gumbel",
    "GumbelRao",
    "Method",
    "Perturbed",
    "ReinMax",
    "Rows",
    "Softmax",
    "Span",
    "Sparsemax",
    "Structure",
    "align",
    "argmax",
    "argmin",
    "ceil",
    "compare_methods",
    "custom_gradient",
    "diagnose",
    "digitize",
    "dot_product_attention",
    "dynamic_program",
    "entmax",
    "entmax_loss",
    "expectation",
    "floor",
    "gate",
    "gather",
    "gather_top_k",
    "greater",
    "greater_equal",
    "gumbel_softmax",
    "gumbel_softmax_log_prob",
    "hard_concrete",
    "hard_concrete_l0",
    "k_hot",
    "kmeans_init",
    "less",
    "less_equal",
    "log_gumbel_softmax",
    "lookup",
    "match",
    "median",
    "one_hot",
    "permutation_matrix",
    "quantile",
    "quantize",
    "rank",
    "relax",
    "round",
    "sign",
    "softmax",
    "sort",
    "sort_by",
    "span",
    "sparsemax",
    "sparsemax_loss",
    "straight_through",
    "subset",
    "switch",
    "take",
    "through_solver",
    "viterbi",
    "where",
]


def __getattr__(name: str) -> object:
    """Imports the Flax modules on first use, since Flax is slow to import."""
    if name in ("nnx", "linen"):
        return _import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
