"""Losses whose Wasserstein and adversarial risks `transport` knows, on rows inside [−1, 1]."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.neural_network import MLPClassifier

from references import transport

ROWS, WIDTH, PIECES = 16, 12, 6
_RNG = np.random.default_rng(0)
X = _RNG.uniform(-1, 1, (ROWS, WIDTH))
_PORTFOLIO = _RNG.dirichlet(np.ones(WIDTH))
_SLOPES = _RNG.normal(size=(PIECES, WIDTH)) * _RNG.uniform(0.3, 1.5, (PIECES, 1))
_OFFSETS = 2 * _RNG.normal(size=PIECES)
_PRICES = np.linspace(1, 6, WIDTH)
MAXIMUM, MINIMUM, SEPARABLE = range(3)
OPEN, BOX = {"lower": -np.inf, "upper": np.inf}, {"lower": -1.0, "upper": 1.0}


def _newsvendor_terms(z):
    return np.maximum(_PRICES * (z - 0.4), 0.4 - z)


class Pieces(NamedTuple):
    """All are one function of their numbers, so that one compilation serves them all."""

    kind: int
    slopes: np.ndarray
    offsets: np.ndarray

    def loss(self, z):
        scores = z @ self.slopes.T + self.offsets[None]
        separable = jnp.maximum(_PRICES[None] * (z - 0.4), 0.4 - z).sum(1)
        return jnp.stack([scores.max(1), scores.min(1), separable])[self.kind]

    def risk(self, *, p, order, radius, lower, upper):
        """p = ∞ is the adversarial risk. The separable loss has a reference only for p = order."""
        ball, affine = {"radius": radius, "lower": lower, "upper": upper}, (*self[1:], X)
        if self.kind == MINIMUM:
            return transport.min_affine(*affine, p=p, order=order, **ball)
        if self.kind == MAXIMUM and p == np.inf:
            return transport.max_affine_attack(*affine, order=order, **ball)
        if self.kind == MAXIMUM:
            return transport.max_affine(*affine, p=p, order=order, **ball)
        if p == np.inf:
            ends = np.clip([X - radius, X + radius], lower, upper)
            return _newsvendor_terms(ends).max(0).sum(1).mean()
        if p == 1 and upper == np.inf:
            return _newsvendor_terms(X).sum(1).mean() + radius * _PRICES.max()
        return transport.separable(_newsvendor_terms, X, p=p, farthest=min(2.5, 8 * radius), **ball)

    def shortfall(self, value, **ball):
        """How far `value` is below the risk, as a share of the premium."""
        exact = self.risk(**ball)
        return (exact - float(value)) / max(exact - float(self.loss(X).mean()), 1e-3)


def _minimum(seed):
    rng = np.random.default_rng(seed)
    slopes = rng.normal(size=(PIECES, WIDTH)) * rng.uniform(0.3, 1.5, (PIECES, 1))
    return Pieces(MINIMUM, slopes, 2 * rng.normal(size=PIECES))


def _maximum(slopes, offsets):
    return Pieces(MAXIMUM, np.resize(slopes, (PIECES, WIDTH)), np.resize(offsets, PIECES))


PROBLEMS = {
    "linear": _maximum(np.geomspace(1, 0.01, WIDTH), 0.0),
    "mean-CVaR": _maximum([-_PORTFOLIO, -21 * _PORTFOLIO], [0.0, -7.0]),
    "flat hinge": _maximum([np.zeros(WIDTH), _SLOPES[0]], [0.0, -4.0]),
    "pinball": _maximum([_SLOPES[1], -0.5 * _SLOPES[1]], 0.0),
    "maximum of six": Pieces(MAXIMUM, _SLOPES, _OFFSETS),
    "minimum of six": Pieces(MINIMUM, _SLOPES, _OFFSETS),
    "minimum of six others": _minimum(seed=1),
    "newsvendor": Pieces(SEPARABLE, _SLOPES, _OFFSETS),
}


def balls(name, p, order, radii=(0.05, 0.5, 1.5)):
    """The balls in which the problem has a reference, of like size in every norm."""
    if PROBLEMS[name].kind == SEPARABLE and p != order:
        return []
    sizes = np.array(radii) * {1: 2.5, 2: 1.0, np.inf: 0.4}[order]
    return [{"p": p, "order": order, "radius": r, **box} for box in (OPEN, BOX) for r in sizes]


def logits(layers, images):
    for matrix, bias in layers[:-1]:
        images = jax.nn.relu(images @ matrix + bias[None])
    return images @ layers[-1][0] + layers[-1][1][None]


def digits_loss(layers, images, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits(layers, images), labels)


@functools.cache
def digits_network(rows=64):
    """A ReLU network 64-64-64-10 trained on scikit-learn's digits, and held-out rows in [0, 1]."""
    images, labels = load_digits(return_X_y=True)
    images = images / 16
    model = MLPClassifier((64, 64), learning_rate_init=0.01, max_iter=200, random_state=0)
    model.fit(images[:1500], labels[:1500])
    layers = jax.tree.map(np.float32, list(zip(model.coefs_, model.intercepts_, strict=True)))
    return layers, np.float32(images[1500:][:rows]), labels[1500:][:rows]


def digits_attack(layers, images, labels, radius, order, **box):
    return transport.targeted_pgd(
        jax.tree_util.Partial(logits, layers), images, labels, radius, order, **box
    )


def digits_transport(layers, images, labels, **box):
    """The risk, for any p and radius, of the best plan on targeted attacks of 13 lengths."""
    lengths = np.append(0, np.geomspace(0.1, 3, 13))
    losses = np.stack([digits_attack(layers, images, labels, r, 2, **box) for r in lengths], 1)
    return lambda p, radius: transport.dual_risk(losses, lengths**p, radius**p)


class Stumps(NamedTuple):
    """Boosted stumps, which are a sum over features, with every move that changes one term."""

    model: GradientBoostingRegressor
    x: np.ndarray
    lengths: np.ndarray  # [rows, features, moves]
    gains: np.ndarray

    def loss(self, z):
        result = jax.ShapeDtypeStruct(z.shape[:1], z.dtype)
        return jax.pure_callback(lambda z: np.float32(self.model.predict(np.asarray(z))), result, z)

    def premium(self, p, radius):
        """With order = p."""
        if p == np.inf:
            return np.where(self.lengths <= radius, self.gains, 0).max(-1).sum(1).mean()
        return transport.dual_risk(self.gains, self.lengths**p, radius**p)


@functools.cache
def stumps(rows=16):
    x = np.random.default_rng(0).normal(size=(300, 5)).astype(np.float32)
    y = np.sin(2 * x[:, 0]) + x[:, 1] ** 2 / 2 + x[:, 2] - np.abs(x[:, 3]) + x[:, 4] / 2
    model = GradientBoostingRegressor(max_depth=1, n_estimators=60, learning_rate=0.3).fit(x, y)
    cuts, x = np.array([tree.tree_.threshold[0] for tree in model.estimators_[:, 0]]), x[:rows]
    moves = np.pad(np.append(cuts - 1e-5, cuts + 1e-5) - x[..., None], ((0, 0), (0, 0), (1, 0)))
    points = x[:, None, None] + moves[..., None] * np.eye(5)[None, :, None]
    values = model.predict(points.reshape(-1, 5)).reshape(moves.shape)
    return Stumps(model, x, np.abs(moves), values - values[..., :1])
