"""Trains a small Flax network on scikit-learn's digits: `python -m dro_optax.demo`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import dro_optax as dro

BATCH = 64
NOISE = 0.3
ATTACK = 0.1

Objective = Callable[[Any, jax.Array, jax.Array, jax.Array], jax.Array]


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.relu(nn.Dense(128)(x))
        x = nn.relu(nn.Dense(128)(x))
        return nn.Dense(10, name="head")(x)


def logits(params: Any, x: jax.Array) -> jax.Array:
    return jnp.asarray(Classifier().apply(params, x))


def losses(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits(params, x), y)


def mean_loss(params: Any, key: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    return losses(params, x, y).mean()


def sinkhorn_loss(params: Any, key: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    """The worst case within two nats of pixel noise with a standard deviation of 0.2."""
    return dro.sinkhorn_risk(
        lambda x, y: losses(params, x, y), key, x, y, kernel=dro.Gaussian(0.04), radius=0.08
    )


def train(name: str, tx: Any, objective: Objective, x: jax.Array, y: jax.Array, steps: int) -> Any:
    @jax.jit
    def step(params: Any, state: Any, index: int) -> tuple[Any, Any]:
        rows_key, noise_key = jax.random.split(jax.random.key(index))
        rows = jax.random.randint(rows_key, (BATCH,), 0, len(x))
        grads = jax.grad(objective)(params, noise_key, x[rows], y[rows])
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params = jax.jit(Classifier().init)(jax.random.key(0), x[:1])
    state = tx.init(params)
    for index in trange(steps, desc=f"{name:<22}", unit="step"):
        params, state = jax.block_until_ready(step(params, state, index))
    return params


@jax.jit
def accuracies(params: Any, x: jax.Array, y: jax.Array) -> list[jax.Array]:
    """On the images as they are, with noise, and moved against the model's own gradient."""
    noisy = x + NOISE * jax.random.normal(jax.random.key(0), x.shape)
    attacked = x + ATTACK * jnp.sign(jax.grad(lambda x: losses(params, x, y).sum())(x))
    shifted = (jnp.clip(images, 0, 1) for images in (x, noisy, attacked))
    return [jnp.mean(logits(params, images).argmax(-1) == y) for images in shifted]


def main(steps: int = 400) -> None:
    images, labels = load_digits(return_X_y=True)
    parts = train_test_split(np.float32(images / 16), labels, random_state=0, stratify=labels)
    x, test_x, y, test_y = map(jnp.asarray, parts)

    rate = optax.linear_schedule(0.02, 0.0, steps)
    runs = {
        "AdamW": (optax.adamw(optax.linear_schedule(0.01, 0.0, steps)), mean_loss),
        "Muon": (optax.contrib.muon(rate), mean_loss),
        "drosd": (dro.drosd(rate), mean_loss),
        "drosd + Sinkhorn loss": (dro.drosd(rate), sinkhorn_loss),
    }
    trained = {name: train(name, *run, x, y, steps) for name, run in runs.items()}

    print(f"\n{'Test accuracy':<22}{'clean':>12}{f'noise {NOISE}':>12}{f'attack {ATTACK}':>12}")
    for name, params in trained.items():
        cells = (f"{float(share):>12.1%}" for share in accuracies(params, test_x, test_y))
        print(f"{name:<22}{''.join(cells)}")


if __name__ == "__main__":
    main()
