import contextlib

import jax
import jax.numpy as jnp
import numpy as np

import dro_optax as dro

EXACT = dro.Nuclear(tolerance=0.0)


@contextlib.contextmanager
def float64_mode():
    jax.config.update("jax_enable_x64", True)
    try:
        yield
    finally:
        jax.config.update("jax_enable_x64", False)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def noise_like(tree, seed=0, dtype=None):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: jnp.asarray(rng.standard_normal(x.shape), dtype or x.dtype), tree)


def polar64(x):
    """The polar factor and the nuclear norm of a full-rank matrix, in float64."""
    x = np.asarray(x)
    u, values, vh = np.linalg.svd(x.astype(np.result_type(x, np.float64)), full_matrices=False)
    return u @ vh, values.sum(-1)


def run(tx, *gradients, params=None, **extra):
    """The last update and state after these gradients."""
    params = gradients[0] if params is None else params
    state = tx.init(params)
    for gradient in gradients:
        updates, state = tx.update(gradient, state, params, **extra)
    return updates, state


def stream(tx, gradients, samples=None):
    """`step_info` at every step."""

    def step(state, inputs):
        _, state = tx.update(inputs[0], state, sample_grads=inputs[1])
        return state, dro.step_info(state)

    return jax.lax.scan(step, tx.init(gradients[0]), (gradients, samples))[1]
