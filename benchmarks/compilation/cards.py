"""Compiles a function for an NVIDIA card that need not be there, and counts what it would run.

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
device_description_str: "NVIDIA {0.name}"
dnn_version_info {{ major: 9 }}
gpu_device_info {{
  cuda_compute_capability {{ major: {0.major} minor: {0.minor} {extension} }}
  core_count: {0.cores}  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 84942979072  memory_bandwidth: {0.bandwidth}  l2_cache_size: 52428800
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: {0.threads_per_core}
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: {0.shared_memory}
  shared_memory_per_core: {0.shared_memory_per_core}
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  thread_dim_limit_x: 1024  thread_dim_limit_y: 1024  thread_dim_limit_z: 64
  driver_version: "13.0.0"  runtime_version: "13.0.0"
}}
"""
LAUNCH_NOTHING = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
COMPUTATION = re.compile(r"^(ENTRY|%\S+) [^\n]*\{\n(.*?)^\}", re.S | re.M)
INSTRUCTION = re.compile(r"\s+(?:ROOT )?(%\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:,|$)")
NAME = re.compile(r"%[\w.-]+")

# Part of the key of JAX's caches, so that kernels traced for one card do not serve another.
traced_for = jax.make_user_context(None)


@dataclasses.dataclass(frozen=True)
class Card:
    """The limits that decide what compiles. Its clock, cache and memory are given as an H100's."""

    name: str
    major: int
    minor: int
    shared_memory: int  # Bytes for a block.
    shared_memory_per_core: int
    threads_per_core: int
    cores: int
    bandwidth: int

    @functools.cache  # noqa: B019 (the cards live as long as the process)
    def devices(self, count=1):
        """They can be compiled for, and not run."""
        jax.local_devices()  # Loads the CUDA plugin.
        extension = "feature_extension: ACCELERATED_FEATURES" if self.major >= 9 else ""
        target = TARGET.format(self, extension=extension)
        found = topologies.get_topology_desc(
            self.name, "cuda", target_config=target, topology=f"1x1x{count}"
        )
        return np.array(found.devices)

    def lower(self, function, *types):
        """`function`, for arguments of these shapes and dtypes, and any shardings."""
        one_device = jax.sharding.SingleDeviceSharding(self.devices()[0])
        placed = jax.tree.map(lambda x: x.update(sharding=x.sharding or one_device), types)
        return jax.jit(function).lower(*placed)

    def compile(self, function, *types, **options):
        return self.lower(function, *types).compile(options)

    @contextlib.contextmanager
    def kernels(self):
        """Within this, `implementation="fused"` does what it would on this card.

        A kernel that needs too much shared memory raises when it is lowered, as its launch would.
        """
        import jax_triton

        compile_kernel, devices = jax_triton.triton_lib.compile_ttir_inplace, list(self.devices())

        def compile_to_fit(*args):
            kernel = compile_kernel(*args)
            if kernel.shared_mem_bytes > self.shared_memory:
                raise MemoryError(
                    f"{kernel.name} needs {kernel.shared_mem_bytes} bytes of shared memory, and "
                    f"the {self.name} has {self.shared_memory}."
                )
            return kernel

        capability = 10 * self.major + self.minor
        call = functools.partial(jax_triton.triton_call, compute_capability=capability)
        with (
            traced_for(self.name),
            mock.patch("jax.default_backend", lambda: "gpu"),
            mock.patch("jax.devices", lambda: devices),
            mock.patch("jax_triton.triton_call", call),
            mock.patch("jax_triton.triton_lib.compile_ttir_inplace", compile_to_fit),
        ):
            yield


T4 = Card("T4", 7, 5, 65_536, 65_536, 1024, 40, 320_000_000_000)
A100 = Card("A100", 8, 0, 166_912, 167_936, 2048, 108, 2_039_000_000_000)
L4 = Card("L4", 8, 9, 101_376, 102_400, 1536, 58, 300_000_000_000)
H100 = Card("H100", 9, 0, 232_448, 233_472, 2048, 132, 3_352_320_000_000)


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
