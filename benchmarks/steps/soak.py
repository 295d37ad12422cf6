"""100,000 steps of `drosd` under gradient spikes, runs of zeros and skipped NaNs.

The model is a regression whose target jumps every 10,000 steps. A healthy optimizer ends the last
of those laps as it ended the first. Exits with an error on drift, a stall, a state that is not
finite, or a resumed run that differs from the uninterrupted one.
"""

import functools
import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp

import dro_optax as dro
from benchmarks.timing import describe_machine, print_table

LAPS, LAP = 10, 10_000
SHAPES = {"kernel": (16, 32), "bias": (32,)}
OPTIONS = {
    "defaults": {},
    "GradientNoise": {"radius": dro.GradientNoise()},
    "Kronecker": {"whitening": dro.Kronecker()},
}


def disturbance(step):
    """What multiplies the gradient. The zeros last until the momentum has underflowed."""
    step %= LAP
    is_spike = (step % 1000 == 500) & (step < 3000)
    cases = [step % 997 == 0, is_spike, (step >= 3000) & (step < 5000)]
    return jnp.select(cases, [jnp.nan, 100.0 ** (1 + step // 1000), 0.0], 1.0)


@functools.partial(jax.jit, static_argnums=0)
def run_lap(tx, carry, lap):
    """The new parameters and state, and the matrix's error and step length at each step."""
    target = optax.tree.random_like(
        jax.random.fold_in(jax.random.key(0), lap), carry[0], dtype=float
    )

    def step(carry, index):
        params, state = carry
        noise = optax.tree.random_like(jax.random.fold_in(jax.random.key(1), index), target)
        errors = optax.tree.sub(optax.tree.cast(params, jnp.float32), target)
        grads = optax.tree.scale(disturbance(index), optax.tree.add(errors, noise))
        updates, state = tx.update(optax.tree.cast_like(grads, params), state, params)
        trace = jnp.mean(errors["kernel"] ** 2), dro.step_info(state).length["kernel"]
        return (optax.apply_updates(params, updates), state), trace

    return jax.lax.scan(step, carry, lap * LAP + jnp.arange(LAP))


def through_orbax(carry, target):
    with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(f"{folder}/run", {"carry": carry})
        checkpointer.wait_until_finished()
        return checkpointer.restore(f"{folder}/run", {"carry": target})["carry"]


def soak(dtype, options):
    """The cells of one row, and whether all is well."""
    tx = optax.apply_if_finite(dro.drosd(0.1, **options), max_consecutive_errors=5)
    params = {name: jnp.zeros(shape, dtype) for name, shape in SHAPES.items()}
    carries, errors, lengths = [(params, tx.init(params))], [], []
    for lap in range(LAPS):
        carry, (error, length) = run_lap(tx, carries[-1], lap)
        carries.append(carry)
        errors.append(np.mean(error[-3000:]))
        # From the step at which the gradients come back.
        lengths.append(np.min(length[5000:].reshape(-1, 50).mean(1)))
    resumed = through_orbax(carries[LAPS // 2], carries[0])
    for lap in range(LAPS // 2, LAPS):
        resumed, _ = run_lap(tx, resumed, lap)

    is_finite = all(jnp.isfinite(x).all() for x in jax.tree.leaves(carries))
    is_same = jax.tree.all(jax.tree.map(jnp.array_equal, resumed, carries[-1]))
    is_steady = max(errors) < 1.2 * min(errors) < 0.1 and min(lengths) > 0.25
    figures = (f"{x:.4f}" for x in (errors[0], errors[-1], min(lengths)))
    skipped = int(carries[-1][1].total_notfinite)
    return [*figures, skipped, is_finite, is_same], is_finite and is_same and is_steady


if __name__ == "__main__":
    print(describe_machine())
    results = {
        (dtype, name): soak(dtype, options)
        for dtype in ("float32", "bfloat16")
        for name, options in OPTIONS.items()
    }
    header = ["Error, first lap", "Last lap", "Least length", "Skipped", "Finite", "Resumes equal"]
    print_table(["Type", "Options", *header], ([*key, *row] for key, (row, _) in results.items()))
    sys.exit(not all(is_well for _, is_well in results.values()))
