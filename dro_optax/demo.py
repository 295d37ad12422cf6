"""Shows each half of the library on a small Flax model: `python -m dro_optax.demo`."""

from collections.abc import Callable
from pydoc_data.topics import topics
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
CHARACTERS, CONTEXT, WIDTH = 128, 16, 48
NOISE, ATTACK = 0.3, 0.1

Objective = Callable[[Any, jax.Array, jax.Array, jax.Array], jax.Array]
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        places = jnp.arange(CONTEXT)[None]
        x = nn.Embed(CHARACTERS, WIDTH)(tokens) + nn.Embed(CONTEXT, WIDTH)(places)
        h = nn.RMSNorm()(x)
        q, k, v = (nn.Dense(WIDTH)(h).reshape(*tokens.shape, 2, -1) for _ in range(3))
        x += nn.Dense(WIDTH)(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))
        x += nn.Dense(WIDTH)(nn.relu(nn.Dense(4 * WIDTH)(nn.RMSNorm()(x))))
        return nn.Dense(CHARACTERS, name="head")(nn.RMSNorm()(x))


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.relu(nn.Dense(128)(x))
        x = nn.relu(nn.Dense(128)(x))
        return nn.Dense(10, name="head")(x)


def train(name: str, model: nn.Module, tx: Any, objective: Objective, data: Any, steps: int) -> Any:
    x, y = map(jnp.asarray, data)

    @jax.jit
    def step(params: Any, state: Any, index: int) -> tuple[Any, Any]:
        rows_key, noise_key = jax.random.split(jax.random.key(index))
        rows = jax.random.randint(rows_key, (BATCH,), 0, len(x))
        grads = jax.grad(objective)(params, noise_key, x[rows], y[rows])
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params = jax.jit(model.init)(jax.random.key(0), x[:1])
    state = jax.jit(tx.init)(params)
    for index in trange(steps, desc=f"{name:<16}", unit="step"):
        params, state = jax.block_until_ready(step(params, state, index))
    return params


def compare_steps(steps: int = 400) -> None:
    """A character model of Python's own manual, with Muon and with the whitened step."""
    text = np.frombuffer(" ".join("".join(topics.values()).split()).encode("ascii", "ignore"), "u1")
    rows = text[: len(text) - len(text) % (CONTEXT + 1)].reshape(-1, CONTEXT + 1)
    rows = np.random.default_rng(0).permutation(rows).astype(np.int32)
    test, data = ((part[:, :-1], part[:, 1:]) for part in np.split(rows, [1024]))

    @jax.jit
    def loss(params: Any, key: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        return cross_entropy(Transformer().apply(params, x), y).mean()

    # Both leave the embeddings and the head to Adam, so only the matrices' step differs.
    rate = optax.linear_schedule(0.04, 0.0, steps)
    parts = {"matrix": optax.contrib.muon(rate, beta=0.9), "adam": optax.adam(rate, nesterov=True)}
    optimizers = {
        "Muon": optax.partition(parts, dro.Layout().labels),
        "drosd, whitened": dro.drosd(rate, whitening=dro.Kronecker()),
    }
    trained = {
        name: train(name, Transformer(), tx, loss, data, steps) for name, tx in optimizers.items()
    }
    print(f"{'Held-out loss':<16}{'nats':>12}")
    for name, params in trained.items():
        print(f"{name:<16}{loss(params, None, *test):>12.3f}")


def logits(params: Any, x: jax.Array) -> jax.Array:
    return jnp.asarray(Classifier().apply(params, x))


def losses(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
    return cross_entropy(logits(params, x), y)


def mean_loss(params: Any, key: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    return losses(params, x, y).mean()


def sinkhorn_loss(params: Any, key: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    """The worst case within two nats of pixel noise with a standard deviation of 0.2."""
    ball = dro.Sinkhorn(dro.Gaussian(0.04), radius=0.08, estimator=dro.MeanShift())
    return dro.risk(lambda x, y: losses(params, x, y), x, y, ambiguity=ball, key=key)[0]


@jax.jit
def accuracies(params: Any, x: jax.Array, y: jax.Array) -> list[jax.Array]:
    """On the images as they are, with noise, and moved against the model's own gradient."""
    noisy = x + NOISE * jax.random.normal(jax.random.key(0), x.shape)
    attacked = x + ATTACK * jnp.sign(jax.grad(lambda x: losses(params, x, y).sum())(x))
    shifted = (jnp.clip(images, 0, 1) for images in (x, noisy, attacked))
    return [jnp.mean(logits(params, images).argmax(-1) == y) for images in shifted]


def compare_losses(steps: int = 400) -> None:
    """A classifier of scikit-learn's digits, with the mean loss and with the worst case."""
    images, labels = load_digits(return_X_y=True)
    parts = train_test_split(np.float32(images / 16), labels, random_state=0, stratify=labels)
    tx = dro.drosd(optax.linear_schedule(0.02, 0.0, steps))
    trained = {
        name: train(name, Classifier(), tx, objective, parts[::2], steps)
        for name, objective in {"mean loss": mean_loss, "Sinkhorn loss": sinkhorn_loss}.items()
    }
    print(f"{'Test accuracy':<16}{'clean':>12}{f'noise {NOISE}':>12}{f'attack {ATTACK}':>12}")
    for name, params in trained.items():
        cells = (f"{float(share):>12.1%}" for share in accuracies(params, *parts[1::2]))
        print(f"{name:<16}{''.join(cells)}")


if __name__ == "__main__":
    compare_steps()
    print()
    compare_losses()
