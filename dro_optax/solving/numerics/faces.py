"""Learns the shape of a convex set from its Euclidean projection."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy import linalg, optimize

from dro_optax.solving.numerics.bfgs import Projection
from dro_optax.solving.numerics.metric import Metric

_MAX_ROUNDS = 30
_EPSILON = np.finfo(np.float64).eps


class Faces(NamedTuple):
    """Planes that bound the feasible moves d from a point: normals @ d ≤ slacks."""

    normals: np.ndarray
    slacks: np.ndarray


class Face(NamedTuple):
    normal: np.ndarray
    point: np.ndarray


def seen_from(position: np.ndarray, faces: Iterable[Face]) -> Faces:
    normals, points = np.reshape(list(faces), (-1, 2, len(position))).swapaxes(0, 1)
    return Faces(normals, np.sum(normals * (points - position), 1))


def find_face(projection: Projection, probe: np.ndarray) -> Face | None:
    """A plane between the probe and the set, unless the probe lies inside."""
    point = projection.apply(probe)
    normal = probe - point
    if not normal.any():
        return None
    # Rounding tilts a short normal, so the probe is taken again from farther out.
    length = np.linalg.norm(point[normal != 0]) + np.linalg.norm(normal)
    probe = point + normal * (length / np.linalg.norm(normal))
    point = projection.apply(probe)
    normal = probe - point
    return Face(normal / length, point) if np.linalg.norm(normal) > 1e-3 * length else None


def non_negative_weights(rows: np.ndarray) -> np.ndarray:
    """Weights for which the sum of the rows comes nearest to (0, ..., 0, 1)."""
    lengths = np.linalg.norm(rows, axis=1)
    lengths = np.where(lengths > 0, lengths, 1)
    target = np.r_[np.zeros(rows.shape[1] - 1), 1]
    scaled = np.nan_to_num(rows / lengths[:, None])
    return optimize.nnls(scaled.T, target, maxiter=30 * len(rows) + 100)[0] / lengths


class WhitenedProjection:
    """Finds the point of the set that is nearest in a metric, by adding faces until it is inside.

    Under raw columns, the nearest point in the Euclidean sense can have vastly different losses.
    """

    def __init__(self, projection: Projection, metric: Metric) -> None:
        self._projection, self._metric = projection, metric
        self._faces: deque[Face] = deque(maxlen=6 * len(metric.spreads) + 10)
        self._binding = np.zeros((0, len(metric.spreads)))

    def apply(self, position: np.ndarray) -> np.ndarray:
        for _ in range(_MAX_ROUNDS):
            move = self._shortest_move(position)
            outer = position + self._metric.move(move)
            inner = self._projection.apply(outer)
            miss = np.linalg.norm(self._metric.whiten_move(outer - inner))
            size = np.abs(inner[outer != inner]).max(initial=0)
            is_rounding = np.abs(outer - inner).max() <= 10 * _EPSILON * size
            if miss <= 1e-3 * np.linalg.norm(move) or is_rounding:
                break
            if face := find_face(self._projection, outer):
                self._faces.append(face)
        return inner

    def tangent(self, _: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """The part of a gradient that lies along the faces which the last point met."""
        whitened = self._metric.whiten_gradient(gradient)
        if len(self._binding):
            across = linalg.orth(self._binding.T)
            whitened = whitened - across @ (whitened @ across)
        return self._metric.gradient(whitened)

    def _shortest_move(self, position: np.ndarray) -> np.ndarray:
        """To within all the known faces, by the dual of that least-distance problem."""
        normals, slacks = seen_from(position, self._faces)
        # Rounding must not make opposite faces cross.
        slacks = slacks + 2 * _EPSILON * np.abs(normals) @ np.abs(position)
        normals = self._metric.whiten_gradient(normals)
        lengths = np.linalg.norm(normals, axis=1)
        self._binding, distance = normals[:0], np.max(-slacks / lengths, initial=0)
        if not 0 < distance < np.inf:
            return np.zeros_like(position)
        rows = -np.c_[normals, slacks / distance]
        weights = non_negative_weights(rows)
        self._binding = (normals / lengths[:, None])[weights > 0]
        total = weights @ rows
        return np.nan_to_num(distance * total[:-1] / (1 - total[-1]), posinf=0, neginf=0)
