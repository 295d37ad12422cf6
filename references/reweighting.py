"""The reweighting sets as convex programs over the worst case's weights, in float64."""

import cvxpy as cp
import numpy as np


def _worst(losses, weights, constrain):
    """The value and weights of the worst case among those that `constrain(q, p)` allows."""
    losses, weights = np.asarray(losses, float), np.asarray(weights, float)
    counts = weights > 0
    p, centre = weights[counts] / weights.sum(), losses[counts].mean()
    q = cp.Variable(len(p), nonneg=True)
    problem = cp.Problem(
        cp.Maximize(q @ (losses[counts] - centre)), [cp.sum(q) == 1, *constrain(q, p)]
    )
    value, worst = centre + problem.solve(cp.CLARABEL), np.zeros_like(losses)
    worst[counts] = q.value
    return value, worst


def kl(losses, weights, radius):
    return _worst(losses, weights, lambda q, p: [cp.sum(cp.rel_entr(q, p)) <= radius])


def chi_square(losses, weights, radius):
    return _worst(losses, weights, lambda q, p: [cp.norm((q - p) / p**0.5) <= (2 * radius) ** 0.5])


def cvar(losses, weights, tail):
    return _worst(losses, weights, lambda q, p: [q <= p / tail])


def spectral(losses, weights, distortion):
    """Every subset of the rows keeps at least Φ of its weight. For a few rows only."""

    def constrain(q, p):
        subsets = (np.arange(1, 2 ** len(p) - 1)[:, None] >> np.arange(len(p))) & 1
        return [subsets @ q >= distortion(subsets @ p)] if len(p) > 1 else []

    return _worst(losses, weights, constrain)


def groups(losses, weights, ids):
    def constrain(q, p):
        counted = np.asarray(ids)[np.asarray(weights) > 0]
        laws = (counted[:, None] == np.unique(counted)) * p[:, None]
        return [q == laws / laws.sum(0) @ cp.Variable(laws.shape[1], nonneg=True)]

    return _worst(losses, weights, constrain)
