"""The user's `project`, checked, as a function of flat vectors."""

import itertools
from collections.abc import Callable

import jax
import numpy as np
from jax import Array

from dro_optax._common.arrays import PyTree
from dro_optax.solving.numerics.bfgs import Projection
from dro_optax.solving.programs import TreeShape, UserFunction, bind, fingerprint

_PROBE_DISTANCES = 0.01, 0.3, 3.0, 100.0  # relative to the size of the parameters
_SLACK = 1e-5  # for projections that iterate


def trace_projection(project: Callable[[PyTree], PyTree], params: PyTree) -> UserFunction:
    digest, projected = fingerprint(project, params)
    before, after = (jax.tree.map(lambda leaf: leaf.shape, tree) for tree in (params, projected))
    if before != after:
        raise ValueError(f"project must return params of shape {before}, but gave {after}.")
    return UserFunction(project, TreeShape.of(params), digest)


def _apply(project: UserFunction, position: Array) -> tuple[Array]:
    return (project(position),)


def _tangent(project: UserFunction, position: Array, vector: Array) -> tuple[Array]:
    return jax.jvp(project, (position,), (vector,))[1:]


def make_projection(project: UserFunction, start: np.ndarray) -> Projection:
    """Checks the projection around `start`, and finds a derivative that can be trusted."""
    compiled, compiled_tangent = bind(_apply, project), bind(_tangent, project)

    def apply(position: np.ndarray) -> np.ndarray:
        return compiled(position)[0]

    def tangent(position: np.ndarray, vector: np.ndarray) -> np.ndarray:
        return np.nan_to_num(compiled_tangent(position, vector)[0])

    def tangent_by_differences(position: np.ndarray, vector: np.ndarray) -> np.ndarray:
        outside = position - apply(position)
        if not outside.any() or not vector.any():
            return vector
        length = max(1e-3 * np.linalg.norm(outside), 1e-11 * np.linalg.norm(position))
        step = length / np.linalg.norm(vector)
        moved = position + step * vector
        return vector - (moved - apply(moved) - outside) / step

    # JAX's derivative of a bisection ignores how its root moves.
    probes = check_projection(apply, start)
    errors = [
        np.linalg.norm(tangent(at, along) - tangent_by_differences(at, along))
        > 0.02 * np.linalg.norm(along)
        for at, along in itertools.pairwise(probes)
    ]
    return Projection(apply, tangent_by_differences if np.mean(errors) > 0.2 else tangent)


def check_projection(apply: Callable[[np.ndarray], np.ndarray], near: np.ndarray) -> np.ndarray:
    """Raises unless `apply` acts as a Euclidean projection on some probes, which it returns.

    A projection leaves its results where they are, and seen from one result, the point that it
    came from and any other result lie at least 90° apart.
    """
    count = 16 if len(near) < 10_000 else 2
    noise = np.random.default_rng(0).standard_normal((len(_PROBE_DISTANCES), count, len(near)))
    size = np.sqrt(np.mean(near**2)) or 1 / len(near)
    probes = near + size * np.concatenate(np.array(_PROBE_DISTANCES)[:, None, None] * noise)
    results = np.array([apply(probe) for probe in probes])
    normals, lengths = probes - results, np.linalg.norm(probes, axis=1)

    drifts = np.linalg.norm([apply(result) - result for result in results], axis=1)
    overlaps = normals @ results.T - np.sum(normals * results, 1)[:, None]
    spans = np.linalg.norm(results, axis=1) + np.linalg.norm(near)
    allowed = _SLACK * (np.outer(lengths, spans) + np.outer(spans, lengths))
    if not ((drifts <= _SLACK * (lengths + spans)).all() and (overlaps <= allowed).all()):
        raise ValueError(
            "project is no Euclidean projection onto a convex set: it must return the nearest "
            "point of the set, which rescaling after a clip or chaining two projections does not. "
            "State the limits as constraints=[dro.Constraint(fn, lower=..., upper=...)] instead."
        )
    return probes
