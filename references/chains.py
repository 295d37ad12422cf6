"""Reference Sinkhorn risks from long annealed chains, which share no code with the library.

The chains start from the Gaussian kernel, and cool so slowly that one run gives the whole dual.
Its log normalisers are too low on average, if anything, so the risks are lower bounds.
"""

import jax
import jax.numpy as jnp
import numpy as np

from references.exact import Exact

_STEPS_PER_CALL = 50


def risks(loss, x, y, sigma, budgets, *, chains=16, pace=0.005):
    """`Exact` for each budget. A step raises 1/T by `pace` over the losses' typical deviation."""
    shape = (len(x), chains, *x.shape[1:])
    labels = jax.tree.map(lambda leaf: np.repeat(leaf, chains, 0), y)

    def evaluate(noise):
        def total(noise):
            points = (x[:, None] + sigma * noise.reshape(shape)).reshape(-1, *shape[2:])
            losses = loss(points, labels).reshape(shape[:2])
            return losses.sum(), losses

        return jax.grad(total, has_aux=True)(noise)

    def energy(beta, noise, momentum, losses):
        return jnp.sum(noise**2 + momentum**2, -1) / 2 - beta * losses

    def step(state, key):
        beta, log_weights, chain = state
        keys = jax.random.split(key, 3)
        rise = pace / jnp.sqrt(chain[3].var(1).mean())
        beta, log_weights = beta + rise, log_weights + rise * chain[3]
        log_z = jax.nn.logsumexp(log_weights, 1, keepdims=True) - np.log(chains)
        shares = jax.nn.softmax(log_weights)
        record = beta, log_z.mean(), jnp.sum(shares * chain[3], 1).mean()

        levels = (jnp.arange(chains)[None] + jax.random.uniform(keys[0], (len(x), 1))) / chains
        picks = jnp.sum(shares.cumsum(1)[:, None, :-1] < levels[..., None], -1)
        is_uneven = jnp.sum(shares**2, 1, keepdims=True) > 1 / (0.6 * chains)
        picks = jnp.where(is_uneven, picks, jnp.arange(chains)[None])
        log_weights = jnp.where(is_uneven, log_z, log_weights)
        noise, momentum, slopes, losses = (a[jnp.arange(len(x))[:, None], picks] for a in chain)

        momentum = 0.5 * momentum + 0.75**0.5 * jax.random.normal(keys[1], noise.shape)
        kicked = momentum + beta * np.tan(0.4) * slopes
        moved = np.cos(0.8) * noise + np.sin(0.8) * kicked
        new_slopes, new_losses = evaluate(moved)
        turned = np.cos(0.8) * kicked - np.sin(0.8) * noise + beta * np.tan(0.4) * new_slopes
        gain = energy(beta, noise, momentum, losses) - energy(beta, moved, turned, new_losses)
        accept = jnp.log(jax.random.uniform(keys[2], shape[:2])) < gain
        chain = tuple(
            jnp.where(accept if new.ndim == 2 else accept[..., None], new, old)
            for new, old in zip(
                (moved, turned, new_slopes, new_losses),
                (noise, -momentum, slopes, losses),
                strict=True,
            )
        )
        return (beta, log_weights, chain), record

    advance = jax.jit(lambda state, keys: jax.lax.scan(step, state, keys))
    rng, records = np.random.default_rng(0), np.zeros((3, 1))
    noise, momentum = rng.standard_normal((2, *shape[:2], x[0].size), np.float32)
    state = np.float32(0), np.zeros(shape[:2], np.float32), (noise, momentum, *evaluate(noise))
    while records[0, -1] * records[2, -1] - records[1, -1] < 1.1 * max(budgets):
        keys = jax.random.split(jax.random.key(records.shape[1]), _STEPS_PER_CALL)
        state, record = advance(state, keys)
        records = np.hstack([records, record])
    betas, log_z, _ = records[:, 1:]
    # The mean is taken afresh, and all but exactly, since the first steps give it only roughly.
    fresh = rng.standard_normal((16, *noise.shape), np.float32)
    mean = np.mean([jax.jit(evaluate)(sign * each)[1] for each in fresh for sign in (1, -1)])
    duals = [(budget + log_z) / betas for budget in budgets]
    return [Exact(dual.min(), 1 / betas[dual.argmin()], dual.min() - mean) for dual in duals]
