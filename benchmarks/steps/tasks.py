"""Small training tasks on real data, and one compiled loop that trains any of them."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

from benchmarks.datasets import bible_characters, fashion_mnist

dense = functools.partial(nn.Dense, use_bias=False)


def causal_attention(q, k, v, length, heads=2):
    """On `[tokens, width]`. With one batch axis, a CPU takes a third less time than Flax's."""

    def split(x):
        x = x.reshape(-1, length, heads, x.shape[-1] // heads).swapaxes(1, 2)
        return x.reshape(-1, *x.shape[2:])

    scores = split(q) @ split(k).mT / np.sqrt(q.shape[-1] // heads)
    mixed = nn.softmax(jnp.where(np.tri(length, dtype=bool)[None], scores, -1e9)) @ split(v)
    return mixed.reshape(-1, heads, *mixed.shape[1:]).swapaxes(1, 2).reshape(q.shape)


class Transformer(nn.Module):
    width: int
    layers: int = 2
    alphabet: int = 73

    @nn.compact
    def __call__(self, tokens):
        batch, length = tokens.shape
        x = nn.Embed(self.alphabet, self.width)(tokens)
        x += nn.Embed(length, self.width)(jnp.arange(length))[None]
        x = x.reshape(-1, self.width)
        for _ in range(self.layers):
            h = nn.RMSNorm()(x)
            q, k, v = (dense(self.width)(h) for _ in range(3))
            x += dense(self.width)(causal_attention(q, k, v, length))
            x += dense(self.width)(nn.relu(dense(4 * self.width)(nn.RMSNorm()(x))))
        return nn.Dense(self.alphabet, name="head")(nn.RMSNorm()(x)).reshape(batch, length, -1)


class GatedConvolutions(nn.Module):
    """A language model with no attention: each layer gates a mix of the last few characters."""

    width: int = 64
    layers: int = 3
    reach: int = 4
    alphabet: int = 128

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(self.alphabet, self.width)(tokens)
        for _ in range(self.layers):
            h = jnp.pad(nn.LayerNorm()(x), [(0, 0), (self.reach - 1, 0), (0, 0)])
            h = jnp.concatenate([h[:, at : at + x.shape[1]] for at in range(self.reach)], -1)
            x += dense(self.width)(nn.silu(dense(self.width)(h)) * dense(self.width)(h))
        return nn.Dense(self.alphabet, name="head")(nn.LayerNorm()(x))


class Perceptron(nn.Module):
    width: int = 64

    @nn.compact
    def __call__(self, images):
        x = images.reshape(len(images), -1)
        for _ in range(3):
            x = nn.relu(nn.Dense(self.width)(x))
        return nn.Dense(10, name="head")(x)


class ConvNet(nn.Module):
    @nn.compact
    def __call__(self, images):
        x = nn.relu(nn.Conv(16, (3, 3), strides=2)(images[..., None]))
        x = nn.relu(nn.Conv(32, (3, 3), strides=2, padding="VALID")(x))
        x = nn.relu(nn.Dense(64)(x.reshape(len(x), -1)))
        return nn.Dense(10, name="head")(x)


class Task(NamedTuple):
    model: nn.Module
    data: Callable[[], tuple]  # -> (inputs, labels) for training, then for validation
    batch: int
    steps: int
    decays: bool = True  # Whether the learning rate falls linearly to zero.
    microbatches: int = 0  # If any, each is spoilt apart, and they go to `sample_grads`.
    spoil: Callable | None = None  # (key, gradient) -> what the optimizer sees


def split_passages(characters, context=32):
    """Non-overlapping passages, of which 512 random ones are held out."""
    passages = characters[: len(characters) // (context + 1) * (context + 1)]
    passages = np.random.default_rng(0).permutation(passages.reshape(-1, context + 1))
    return tuple((part[:, :-1], part[:, 1:]) for part in (passages[512:], passages[:512]))


@functools.cache
def text():
    return split_passages(bible_characters())


@functools.cache
def quotations():
    """The ASCII characters of Debian's `fortunes` package."""
    files = sorted(Path("/usr/share/games/fortunes").glob("*.u8"))
    codes = np.concatenate([np.fromfile(file, np.uint8) for file in files])
    return split_passages(codes[codes < 128].astype(np.int32))


@functools.cache
def clothes():
    """Fashion-MNIST at 14 × 14 pixels. The last 10,000 training images are held out."""
    images, labels = fashion_mnist()
    images = images.reshape(-1, 14, 2, 14, 2).mean((2, 4))
    images = (images - images.mean()) / images.std()
    return (images[:50_000], labels[:50_000]), (images[50_000:], labels[50_000:])


TEXT_TASKS = {
    "width 48, batch 32": Task(Transformer(48), text, 32, 500),
    "width 48, batch 96": Task(Transformer(48), text, 96, 500),
    "width 96, batch 32": Task(Transformer(96), text, 32, 500),
    "width 48, 2,000 steps": Task(Transformer(48), text, 32, 2000),
}
# Nothing is tuned on this task, and it played no part in choosing the form of whitening.
HELD_OUT_TASKS = {"gated convolutions": Task(GatedConvolutions(), quotations, 48, 500)}
IMAGE_TASKS = {
    "MLP, batch 32": Task(Perceptron(), clothes, 32, 1000),
    "MLP, batch 512": Task(Perceptron(), clothes, 512, 300),
    "CNN, batch 32": Task(ConvNet(), clothes, 32, 600),
    "CNN, batch 256": Task(ConvNet(), clothes, 256, 200),
}


def heavy_tailed_noise(key, grads):
    """Adds Gaussian noise, whose size at each step is drawn from a Cauchy distribution."""
    size_key, noise_key = jax.random.split(key)
    noise = optax.tree.random_like(noise_key, grads)
    return optax.tree.add_scale(grads, 0.003 * jax.random.cauchy(size_key), noise)


@functools.cache
def mislabelled_clothes():
    """Two in five training labels are drawn at random."""
    (images, labels), validation = clothes()
    rng = np.random.default_rng(0)
    wrong = rng.integers(10, size=len(labels), dtype=labels.dtype)
    return (images, np.where(rng.random(len(labels)) < 0.4, wrong, labels)), validation


HARD_TASKS = {
    "constant rate": IMAGE_TASKS["MLP, batch 512"]._replace(decays=False, steps=600),
    "heavy-tailed gradients": IMAGE_TASKS["MLP, batch 32"]._replace(spoil=heavy_tailed_noise),
    "label noise": IMAGE_TASKS["MLP, batch 32"]._replace(data=mislabelled_clothes),
}

SPLIT_TASKS = {
    "heavy-tailed microbatches": IMAGE_TASKS["MLP, batch 512"]._replace(
        spoil=heavy_tailed_noise, microbatches=2
    )
}


def cross_entropy(model, params, inputs, labels):
    logits = model.apply(params, inputs)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def trainer(task: Task, optimizer: Callable) -> Callable:
    """`train(seed, steps, **options)` -> validation loss, with `optimizer(schedule, **options)`.

    All of its arguments are traced, so one compilation serves a whole grid.
    `schedule(peak)` is the task's learning-rate schedule.
    """
    loss = functools.partial(cross_entropy, task.model)
    data = jax.tree.map(jnp.asarray, task.data())

    @jax.jit
    def run(data, seed, steps, options):
        training, validation = data
        start, shuffle, spoil = jax.random.split(jax.random.key(seed), 3)
        params = task.model.init(start, training[0][:1])
        tx = optimizer(lambda peak: lambda t: peak * (1 - task.decays * t / steps), **options)

        def gradient(params, key, rows):
            grads = jax.grad(loss)(params, *(part[rows] for part in training))
            return task.spoil(key, grads) if task.spoil else grads

        def step(index, carry):
            params, state = carry
            key = jax.random.fold_in(shuffle, index)
            rows = jax.random.randint(key, (task.batch,), 0, len(training[0]))
            key, samples = jax.random.fold_in(spoil, index), None
            if task.microbatches:
                keys = jax.random.split(key, task.microbatches)
                samples = jax.vmap(gradient, (None, 0, 0))(
                    params, keys, rows.reshape(len(keys), -1)
                )
                grads = jax.tree.map(lambda x: x.mean(0), samples)
            else:
                grads = gradient(params, key, rows)
            updates, state = tx.update(grads, state, params, sample_grads=samples)
            return optax.apply_updates(params, updates), state

        return loss(jax.lax.fori_loop(0, steps, step, (params, tx.init(params)))[0], *validation)

    def train(seed, steps=task.steps, **options):
        value = float(run(data, seed, steps, options))
        return value if np.isfinite(value) else np.inf

    return train
