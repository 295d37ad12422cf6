"""Small networks on real data: two classifiers of Fashion-MNIST, and a language model."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.datasets import bible_characters, fashion_mnist

cross_entropy = optax.softmax_cross_entropy_with_integer_labels
TOKENS, EMBEDDING, HEADS = 8, 16, 2


class Network(NamedTuple):
    """`embed(params, x)` gives what may move, and `loss(params, moved, y)` one loss per row."""

    params: Any
    loss: Callable
    train: tuple
    test: tuple
    embed: Callable = lambda params, x: x


def _layers(*shapes):
    rng = np.random.default_rng(0)
    return [
        (
            (rng.normal(size=shape) / np.prod(shape[:-1]) ** 0.5).astype(np.float32),
            np.zeros(shape[-1], np.float32),
        )
        for shape in shapes
    ]


def _add_bias(outputs, bias):
    return outputs + jnp.broadcast_to(bias, outputs.shape)


def _dense(layer, inputs):
    return _add_bias(inputs @ layer[0], layer[1])


@functools.cache
def _images(split):
    """Flat, and pooled to 14 × 14."""
    images, labels = fashion_mnist(split)
    return images.reshape(-1, 14, 2, 14, 2).mean((2, 4)).reshape(-1, 196), labels


def mlp_loss(params, images, labels):
    for layer in params[:-1]:
        images = jax.nn.relu(_dense(layer, images))
    return cross_entropy(_dense(params[-1], images), labels)


def mlp():
    params = _layers(*itertools.pairwise([196, 96, 96, 10]))
    return Network(params, mlp_loss, _images("train"), _images("t10k"))


def cnn_loss(params, images, labels):
    hidden = images.reshape(-1, 14, 14, 1)
    for filters, bias in params[:-1]:
        hidden = jax.lax.conv_general_dilated(
            hidden, filters, (2, 2), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        hidden = jax.nn.relu(_add_bias(hidden, bias))
    return cross_entropy(_dense(params[-1], hidden.reshape(len(hidden), -1)), labels)


def cnn():
    params = _layers((3, 3, 1, 8), (3, 3, 8, 16), (256, 10))
    return Network(params, cnn_loss, _images("train"), _images("t10k"))


def _embed(params, tokens):
    return jax.nn.standardize(jnp.asarray(params["tokens"])[tokens])


def transformer_loss(params, embeddings, y):
    """The mean loss of the tokens that count. Those that do not are padding at the row's end."""
    targets, counts = y
    mixing, merging, up, down, head = params["layers"]
    hidden = embeddings + params["places"][None]
    mixed = _dense(mixing, jax.nn.standardize(hidden)).reshape(len(hidden), TOKENS, 3 * HEADS, -1)
    attended = jax.nn.dot_product_attention(*jnp.split(mixed, 3, 2), is_causal=True)
    hidden += _dense(merging, attended.reshape(hidden.shape))
    hidden += _dense(down, jax.nn.relu(_dense(up, jax.nn.standardize(hidden))))
    return cross_entropy(_dense(head, jax.nn.standardize(hidden)), targets).mean(1, where=counts)


def transformer():
    """One block, on the Bible's characters, in rows of four to eight tokens."""
    rng, text, width = np.random.default_rng(0), bible_characters(), EMBEDDING
    rows = rng.permutation(text[: len(text) // (TOKENS + 1) * (TOKENS + 1)].reshape(-1, TOKENS + 1))
    counts = np.arange(TOKENS) < rng.integers(4, TOKENS + 1, size=(len(rows), 1))
    alphabet = int(text.max()) + 1
    shapes = [(width, 3 * width), (width, width), (width, 2 * width), (2 * width, width)]
    params = {
        "tokens": rng.standard_normal((alphabet, width), np.float32),
        "places": rng.standard_normal((TOKENS, width), np.float32) / 4,
        "layers": _layers(*shapes, (width, alphabet)),
    }
    data = rows[:, :-1], (rows[:, 1:], counts)
    train, test = take(data, slice(10_000, 110_000)), take(data, slice(10_000))
    return Network(params, transformer_loss, train, test, _embed)


def take(data, rows):
    return jax.tree.map(lambda leaf: leaf[rows], data)


def trained(network, steps=1500):
    """The network after plain training with Adam, on batches of 128."""
    optimizer = optax.adam(optax.cosine_decay_schedule(0.01, steps))

    def mean_loss(params, x, y):
        return network.loss(params, network.embed(params, x), y).mean()

    @jax.jit
    def step(params, state, batch):
        updates, state = optimizer.update(jax.grad(mean_loss)(params, *batch), state)
        return optax.apply_updates(params, updates), state

    params, state = network.params, optimizer.init(network.params)
    for rows in np.random.default_rng(0).integers(len(network.train[0]), size=(steps, 128)):
        params, state = step(params, state, take(network.train, rows))
    return network._replace(params=params)
