"""Compiles a function for an H100 that need not be there, and counts what it would run.

The counts leave out arithmetic, caches and autotuning, and charge a kernel for the whole of any
array that it reads. Import this module before JAX.
"""

import contextlib
import dataclasses
import functools
import math
import os
import re
from unittest import mock

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
# Autotuning runs the candidates, which takes a device.
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_gpu_autotune_level=0"

import jax
import numpy as np
from jax.experimental import topologies

TARGET = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 84942979072  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  thread_dim_limit_x: 1024  thread_dim_limit_y: 1024  thread_dim_limit_z: 64
  driver_version: "13.0.0"  runtime_version: "13.0.0"
}
"""
LAUNCH_NOTHING = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
COMPUTATION = re.compile(r"^(ENTRY|%\S+) [^\n]*\{\n(.*?)^\}", re.S | re.M)
INSTRUCTION = re.compile(r"\s+(?:ROOT )?(%\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:,|$)")
NAME = re.compile(r"%[\w.-]+")


@dataclasses.dataclass(frozen=True)
class Counts:
    """A loop of unknown length counts as one trip, and a conditional as its cheapest branch."""

    kernels: int = 0
    bytes: int = 0
    waits: int = 0  # For each of those two, the host must read a predicate back.

    def __add__(self, other):
        return Counts(*map(sum, zip(*map(dataclasses.astuple, (self, other)), strict=True)))

    def __mul__(self, trips):
        return Counts(*(trips * count for count in dataclasses.astuple(self)))


@functools.cache
def devices(count=1):
    """H100s that can be compiled for, and not run."""
    jax.devices()  # Loads the CUDA plugin.
    topology = f"1x1x{count}"
    found = topologies.get_topology_desc("h100", "cuda", target_config=TARGET, topology=topology)
    return np.array(found.devices)


def compile_for_h100(function, *types):
    """`function`, compiled for arguments of these shapes and dtypes, and any shardings."""
    one_device = jax.NamedSharding(jax.sharding.Mesh(devices(), "x"), jax.P())
    placed = jax.tree.map(lambda x: x.update(sharding=x.sharding or one_device), types)
    return jax.jit(function).lower(*placed).compile()


@contextlib.contextmanager
def kernels():
    """Within this, `implementation="fused"` traces the Triton kernels, for an H100."""
    import jax_triton

    call = functools.partial(jax_triton.triton_call, compute_capability=90)
    with (
        mock.patch("jax.default_backend", lambda: "gpu"),
        mock.patch("jax_triton.triton_call", call),
    ):
        yield


def count(compiled):
    """The kernels that a compiled function launches, the bytes they move, and the host's waits."""
    bodies = dict(COMPUTATION.findall(compiled.as_text()))

    def of_computation(name):
        total, sizes = Counts(), {}
        for line in bodies[name].splitlines():
            result, types, operation, operands = INSTRUCTION.match(line).groups()
            sizes[result] = _bytes(types)
            if operation == "while":
                body = of_computation(re.search(r"body=(%[\w.-]+)", line)[1])
                trips = re.search(r'known_trip_count":\{"n":"(\d+)', line)
                total += body * int(trips[1]) if trips else body + Counts(waits=1)
            elif operation in ("conditional", "call"):
                branches = (of_computation(n) for n in NAME.findall(line) if n in bodies)
                total += min(branches, key=lambda branch: branch.bytes)
                total += Counts(waits=int(operation == "conditional"))
            elif operation not in LAUNCH_NOTHING:
                read = sum(sizes[operand] for operand in set(NAME.findall(operands)))
                total += Counts(kernels=1, bytes=sizes[result] + read)
        return total

    return of_computation("ENTRY")


def _bytes(types):
    arrays = re.findall(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", types)
    return sum(
        int(bits or 8) * math.prod(int(size) for size in shape.split(",") if size) // 8
        for bits, shape in arrays
    )
