"""SOAP (Vyas et al., arXiv 2409.11321): Adam in the eigenbases of the gradients' Gram matrices."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax


class Moments(NamedTuple):
    mean: jax.Array
    squares: jax.Array  # In the eigenbases.
    grams: tuple
    bases: tuple


def soap(learning_rate, b1, weight_decay, b2=0.99, every=10):
    """For a tree of matrices and convolutions. The bases are exact, and new at steps 1 to 5."""

    def fresh(param):
        zeros = jnp.zeros_like(param).reshape(-1, param.shape[-1])
        eyes = tuple(jnp.eye(side) for side in zeros.shape)
        return Moments(zeros, zeros, tuple(0 * eye for eye in eyes), eyes)

    def step(gradient, old, count):
        g = gradient.reshape(old.mean.shape)
        grams = optax.tree.update_moment((g @ g.T, g.T @ g), old.grams, b2, 1)

        def refresh():
            bases = tuple(jnp.linalg.eigh(gram)[1] for gram in grams)
            left, right = ((new.T @ was) ** 2 for new, was in zip(bases, old.bases, strict=True))
            return bases, left @ old.squares @ right.T

        is_due = (count <= 5) | (count % every == 0)
        (left, right), squares = jax.lax.cond(is_due, refresh, lambda: (old.bases, old.squares))
        mean = b1 * old.mean + (1 - b1) * g
        squares = b2 * squares + (1 - b2) * (left.T @ g @ right) ** 2
        adam = left.T @ mean @ right / (1 - b1**count)
        adam /= jnp.sqrt(squares / (1 - b2**count)) + 1e-8
        direction = (left @ adam @ right.T).reshape(gradient.shape)
        return direction, Moments(mean, squares, grams, (left, right))

    def init(params):
        return jnp.zeros([], jnp.int32), [fresh(param) for param in jax.tree.leaves(params)]

    def update(grads, state, params=None):
        count, (leaves, structure) = state[0] + 1, jax.tree.flatten(grads)
        results = [step(*pair, count) for pair in zip(leaves, state[1], strict=True)]
        directions, moments = zip(*results, strict=True)
        return structure.unflatten(directions), (count, list(moments))

    return optax.chain(
        optax.GradientTransformation(init, update),
        optax.add_decayed_weights(weight_decay),
        optax.scale_by_learning_rate(learning_rate),
    )
