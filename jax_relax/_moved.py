"""A pickle names the module of each class and function, so a released module keeps its name."""

import importlib
import sys

_NEW_NAMES = {
    "_layers.quantizer": "_layers.quantizers.vector",
    "_selection.concrete": "_losses.densities",
    "_selection.losses": "_losses.fenchel_young",
    "_transforms.diagnosis.blockers": "_transforms.diagnose.blockers",
    "_transforms.diagnosis.report": "_transforms.diagnose.report",
    "_transforms.program.places": "_transforms.tracing.places",
}

for old, new in _NEW_NAMES.items():
    sys.modules[f"jax_relax.{old}"] = importlib.import_module(f"jax_relax.{new}")
