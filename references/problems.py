"""Losses with known Sinkhorn risks, under a Gaussian kernel of deviation 0.5."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from references import exact

EPSILON = 0.25


class Problem(NamedTuple):
    link: Callable  # the loss is link(z @ theta)
    x: np.ndarray
    theta: np.ndarray
    phi: exact.SoftMean
    coldest: float = 0.0

    def loss(self, z):
        return self.link(z @ self.theta)

    def solution(self, budget: float) -> exact.Exact:
        return exact.minimize_dual(self.phi, budget, self.coldest)


def newsvendor_loss(order, demand):
    return 5 * order - 7 * jnp.minimum(order, demand)


def ridge_problems(width: int, rows: int = 16) -> dict[str, Problem]:
    """Losses of one projection, which has deviation 1 under the kernel."""
    rng = np.random.default_rng(0)
    x, theta = rng.normal(size=(rows, width)), rng.normal(size=width)
    theta *= 2 / np.linalg.norm(theta)
    centres = x @ theta
    logistic = exact.ridge(lambda u: np.logaddexp(0, -u - 2), centres, 1)
    return {
        "linear": Problem(lambda u: u, x, theta, lambda t: centres.mean() + 1 / (2 * t)),
        "logistic": Problem(lambda u: jax.nn.softplus(-u - 2), x, theta, logistic),
        "least squares": Problem(
            lambda u: (u - 1) ** 2, x, theta, exact.least_squares(centres - 1, 1), 2
        ),
        "newsvendor": Problem(
            lambda u: newsvendor_loss(-1, u), x, theta, exact.newsvendor(-1, centres, 1)
        ),
        "least squares, zero gradient": Problem(
            lambda u: u**2, 0 * x, theta, exact.least_squares(0 * centres, 1), 2
        ),
        "newsvendor, zero gradient": Problem(
            lambda u: newsvendor_loss(-4, u), 0 * x, theta, exact.newsvendor(-4, 0 * centres, 1)
        ),
    }


def event_problem(width: int, margin: float, rows: int = 16) -> Problem:
    """The 0/1 loss of a half-space, which lies about `margin` standard deviations from the rows."""
    rng = np.random.default_rng(0)
    x, theta = 0.15 * rng.normal(size=(rows, width)), rng.normal(size=width)
    theta /= np.linalg.norm(theta)
    x += margin * EPSILON**0.5 * theta
    return Problem(
        lambda u: jnp.where(u < 0, 1.0, 0.0), x, theta, exact.event(x @ theta / EPSILON**0.5)
    )


def boosted_stumps(width: int, rows: int = 16) -> tuple[Callable, np.ndarray, exact.SoftMean]:
    """A fitted scikit-learn model behind `pure_callback`, rows for it, and the exact φ."""
    from sklearn.ensemble import GradientBoostingRegressor

    rng = np.random.default_rng(0)
    x = rng.normal(size=(400 + rows, width)).astype(np.float32)
    targets = np.sin(2 * x + np.arange(width)) @ rng.uniform(size=width)
    model = GradientBoostingRegressor(n_estimators=40, max_depth=1, learning_rate=0.5, init="zero")
    trees = [tree.tree_ for tree in model.fit(x[rows:], targets[rows:]).estimators_[:, 0]]
    features, thresholds = np.array([(tree.feature[0], tree.threshold[0]) for tree in trees]).T
    left, right = model.learning_rate * np.array([tree.value[1:, 0, 0] for tree in trees]).T
    phi = exact.stumps(features.astype(int), thresholds, right - left, x[:rows], EPSILON**0.5)

    def loss(z):
        shape = jax.ShapeDtypeStruct((len(z),), z.dtype)
        return jax.pure_callback(lambda z: model.predict(np.asarray(z)).astype(z.dtype), shape, z)

    return loss, x[:rows], lambda t: left.sum() + phi(t)


def squared_loss(theta, x, y):
    return (x @ theta - y) ** 2


def mean_cvar_loss(params, returns):
    """Its mean, at the best threshold, is the mean loss plus 10 times its CVaR at 20%."""
    loss = -returns @ params["weights"]
    return loss + 10 * (params["threshold"] + jnp.maximum(loss - params["threshold"], 0) / 0.2)


def onto_simplex(params):
    return params | {"weights": optax.projections.projection_simplex(params["weights"])}


def asset_returns(rng: np.random.Generator, rows: int, assets: int) -> np.ndarray:
    """Asset i returns a shared N(0, 0.02²) plus its own N(0.03i, (0.025i)²)."""
    i = np.arange(1, assets + 1)
    return rng.normal(0, 0.02, (rows, 1)) + rng.normal(0.03 * i, 0.025 * i, (rows, assets))
