"""Measures a move of the parameters by how much it changes the rows' losses.

In these units a problem looks the same whether a column holds years or standard scores.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg


class Sensitivity(NamedTuple):
    """How the rows' losses respond to the parameters at one point."""

    gradients: np.ndarray  # [k, n]; a move d changes the losses by ‖gradients @ d‖, in rms
    size: float  # the mean absolute loss


class Metric(NamedTuple):
    """The length of a move d is ‖stretches ∘ axes(spreads ∘ d)‖."""

    spreads: np.ndarray
    axes: np.ndarray | None = None  # orthonormal rows; None for the coordinate axes
    stretches: np.ndarray | float = 1.0

    @property
    def distortion(self) -> float:
        """Roughly the greatest ratio between the lengths of two Euclidean unit moves."""
        return self.spreads.max() / self.spreads.min() / np.min(self.stretches)

    def whiten_move(self, move: np.ndarray) -> np.ndarray:
        return self._rotate(move * self.spreads) * self.stretches

    def whiten_gradient(self, gradient: np.ndarray) -> np.ndarray:
        return self._rotate(gradient / self.spreads) / self.stretches

    def move(self, whitened: np.ndarray) -> np.ndarray:
        return self._rotate_back(whitened / self.stretches) / self.spreads

    def gradient(self, whitened: np.ndarray) -> np.ndarray:
        return self._rotate_back(whitened * self.stretches) * self.spreads

    def damped(self, least_stretch: float) -> "Metric":
        return self._replace(stretches=np.maximum(self.stretches, least_stretch))

    def _rotate(self, vectors: np.ndarray) -> np.ndarray:
        return vectors if self.axes is None else vectors @ self.axes.T

    def _rotate_back(self, vectors: np.ndarray) -> np.ndarray:
        return vectors if self.axes is None else vectors @ self.axes


def diagonal_metric(gradients: np.ndarray) -> Metric:
    """Parameters of like units share one scale, since few rows give only rough spreads."""
    spreads = _spreads(gradients)
    typical = np.median(spreads)
    return Metric(spreads / np.clip(spreads / typical, 0.5, 2))


def dense_metric(gradients: np.ndarray, rounding: float) -> Metric:
    """Also undoes correlation. Columns that agree to within `rounding` count as the same."""
    spreads, (rows, count) = _spreads(gradients), gradients.shape
    scaled = gradients / spreads
    _, stretches, axes = linalg.svd(scaled, full_matrices=rows < count)
    stretches = np.pad(stretches, (0, count - len(stretches)))
    return Metric(spreads, axes, np.where(stretches > rounding, stretches, 1))


def _spreads(gradients: np.ndarray) -> np.ndarray:
    spreads = np.linalg.norm(gradients, axis=0)
    is_seen = (spreads > 0) & (spreads < np.inf)
    return np.where(is_seen, spreads, np.median(spreads[is_seen]) if is_seen.any() else 1)
