"""Trains for three steps with both halves, and prints the result as JSON.

`python -m tests.distributed_job ADDRESS COUNT INDEX` joins a job of COUNT processes.
"""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, PartitionSpec

import dro_optax as dro


def train(place):
    """The losses and the last parameters. `place(array, *axes)` puts an array on the devices."""
    rng = np.random.default_rng(0)
    x = place(rng.standard_normal((16, 8), np.float32), "data")
    params = [place(rng.standard_normal((8, 8), np.float32) / 3, "data") for _ in range(3)]
    tx = dro.drosd(0.05)

    def risk(params, x):
        def loss(x):
            for kernel in params:
                x = jnp.tanh(x @ kernel)
            return jnp.sum(x**2, -1)

        ball = {"kernel": dro.Gaussian(0.01), "radius": 0.01, "estimator": dro.MonteCarlo(8)}
        return dro.sinkhorn_risk(loss, jax.random.key(0), x, **ball)

    @jax.jit
    def step(params, state, x):
        value, grads = jax.value_and_grad(risk)(params, x)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    state, values = tx.init(params), []
    for _ in range(3):
        params, state, value = step(params, state, x)
        values.append(float(value))
    return values, params


def main(address, count, index):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(address, int(count), int(index), coordinator_bind_address=address)
    mesh = jax.make_mesh((jax.device_count(),), ("data",), axis_types=(AxisType.Auto,))

    def place(array, *axes):
        return jax.device_put(array, jax.NamedSharding(mesh, PartitionSpec(*axes)))

    values, params = train(place)
    own_rows = [[shard.data.tolist() for shard in x.addressable_shards] for x in params]
    print(json.dumps({"values": values, "own rows": own_rows}))


if __name__ == "__main__":
    main(*sys.argv[1:])
