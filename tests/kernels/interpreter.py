"""Stands in for `jax_triton.triton_call`, and runs a kernel in Triton's interpreter."""

import threading
import types

import jax
import numpy as np
from triton.runtime import interpreter

# NaN lies on both sides of each array, so that a kernel that strays is caught.
MARGIN = 256
# The interpreter patches `triton.language` while it runs, and each device has its own thread.
LOCK = threading.Lock()


def triton_call(*arrays, kernel, out_type, grid, num_warps, num_stages, **constants):
    """Any `Ref`s come last among the arrays."""
    refs = [x for x in arrays if isinstance(x, jax.Ref)]
    results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (*refs, *out_type)]

    def run(*arrays):
        blanks = [np.full(t.shape, np.nan, t.dtype) for t in out_type]
        with LOCK, np.errstate(all="ignore"):
            buffers = [_with_margins(x) for x in (*arrays, *blanks)]
            kernel[grid](*(_pointer(x[MARGIN:]) for x in buffers), **constants)
        written = buffers[-len(results) :]
        assert all(np.isnan(x[:MARGIN]).all() and np.isnan(x[-MARGIN:]).all() for x in written)
        return [x[MARGIN:-MARGIN].reshape(t.shape) for x, t in zip(written, results, strict=True)]

    written = jax.pure_callback(run, results, *(x[...] for x in arrays))
    for ref, x in zip(refs, written, strict=False):
        ref[...] = x
    return tuple(written[len(refs) :])


def _with_margins(x):
    margin = np.full(MARGIN, np.nan).astype(x.dtype)
    return np.concatenate([margin, np.ravel(x), margin])


def _pointer(x):
    """Given an array itself, the interpreter would need PyTorch to copy it."""
    tensor = types.SimpleNamespace(data_ptr=lambda: x.ctypes.data, dtype=x.dtype.name)
    return interpreter._implicit_cvt(tensor)
