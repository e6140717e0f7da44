"""A training step over two `jax.distributed` processes on loopback. Each runs this file."""

import json
import os
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_relax as rx

WEIGHTS, INPUTS, TABLE = np.float32(np.random.default_rng(0).standard_normal((3, 8, 8)))


@jax.jit
def step(weights, inputs):
    def loss(weights):
        logits = jnp.matmul(inputs, weights, precision="highest") / 4
        method = rx.Gumbel(rx.Sparsemax())
        return jnp.sin(
            rx.gather(TABLE, logits, batch_dims=0, method=method, key=jax.random.key(0))
        ).sum()

    return weights - jax.grad(loss)(weights)


def run_as_process(port, rank):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,))
    results = []
    # First the batch is split between the processes, then the classes.
    for specs in (P(), P("x")), (P(None, "x"), P()):
        sharded = [
            jax.make_array_from_callback(x.shape, NamedSharding(mesh, spec), x.__getitem__)
            for x, spec in zip((WEIGHTS, INPUTS), specs, strict=True)
        ]
        results.append(np.asarray(jax.jit(step, out_shardings=NamedSharding(mesh, P()))(*sharded)))
    print(json.dumps(np.stack(results).tolist()))


def test_two_processes_take_the_step_that_one_does():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    processes = [
        subprocess.Popen(
            [sys.executable, __file__, str(port), str(rank)],
            env=environment,
            stdout=subprocess.PIPE,
        )
        for rank in range(2)
    ]
    try:
        outputs = [process.communicate(timeout=180)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    expected = step(WEIGHTS, INPUTS)
    assert not np.allclose(expected, WEIGHTS)
    for output in outputs:
        np.testing.assert_allclose(json.loads(output.splitlines()[-1]), [expected] * 2, atol=1e-4)


if __name__ == "__main__":
    run_as_process(*map(int, sys.argv[1:]))
