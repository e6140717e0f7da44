"""Train the pointer model data-parallel, with `pmap` and with a mesh.

Code that is written per device must fold the device's index into the key: a replicated key would
give every shard the same noise. Without an accelerator, four CPU devices stand in.
"""

import common
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pointer_decoder
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

OPTIMIZER = optax.adam(1e-2)
BATCH_PER_DEVICE = 16


def shard_loss(params, batch, key):
    """The mean loss over all devices, computed from one device's shard."""
    key = jax.random.fold_in(key, jax.lax.axis_index("data"))
    return jax.lax.pmean(pointer_decoder.loss(params, batch, key, "gumbel_softmax"), "data")


def gradient_with_pmap(devices):
    def on_device(params, batch, key):
        return jax.lax.pmean(jax.grad(shard_loss)(params, batch, key), "data")

    mapped = jax.pmap(on_device, "data", in_axes=(None, 0, None), out_axes=None, devices=devices)

    def gradient(params, batch, key):
        shards = jax.tree.map(lambda x: x.reshape(len(devices), -1, *x.shape[1:]), batch)
        return mapped(params, shards, key)

    return gradient


def gradient_with_mesh(devices):
    mesh = jax.make_mesh((len(devices),), ("data",), (AxisType.Auto,), devices=devices)
    loss = jax.shard_map(shard_loss, mesh=mesh, in_specs=(P(), P("data"), P()), out_specs=P())
    compiled = jax.jit(jax.grad(loss))

    def gradient(params, batch, key):
        return compiled(params, jax.device_put(batch, NamedSharding(mesh, P("data"))), key)

    return gradient


@jax.jit
def update(params, state, grads):
    updates, state = OPTIMIZER.update(grads, state)
    return optax.apply_updates(params, updates), state


def run(gradient, batch_size, seed, steps):
    training, (sets, mask, labels) = jax.device_get(pointer_decoder.load_sets(seed))
    init_key, noise_key = jax.random.split(jax.random.key(seed))
    params, rng = pointer_decoder.init(init_key), np.random.default_rng(seed)
    state = OPTIMIZER.init(params)
    for step in range(steps):
        picks = rng.integers(len(training[0]), size=batch_size)
        grads = gradient(params, [x[picks] for x in training], jax.random.fold_in(noise_key, step))
        # Waiting keeps CPU devices, which share a few threads, from queueing up collectives.
        params, state = jax.block_until_ready(update(params, state, grads))
    logits = pointer_decoder.classify(jax.device_get(params), jnp.asarray(sets), mask)
    return np.mean(logits.argmax(axis=-1) == labels)


if __name__ == "__main__":
    args = common.command_line(__doc__, steps=600)
    jax.config.update("jax_num_cpu_devices", 4)
    devices = jax.devices()
    print(f"Held-out accuracy after training on {len(devices)} {devices[0].platform} device(s)")
    for name, make_gradient in ("pmap", gradient_with_pmap), ("mesh", gradient_with_mesh):
        batch_size = BATCH_PER_DEVICE * len(devices)
        print(f"{name:>8}: {run(make_gradient(devices), batch_size, args.seed, args.steps):.3f}")
