"""Seeded convex problems for `solve`, each with its exact form in cvxpy.

Every problem has the same shapes, and y carries the choice of loss, so all the problems of one
ambiguity set share one compilation.
"""

import itertools
import warnings
from typing import NamedTuple

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import optax

import dro_optax as dro

ROWS, FEATURES, GROUPS, TAU = 48, 5, 3, 0.8
LOSSES = "squared", "huber", "logistic", "absolute", "quantile", "hinge"
COLUMNS = "standard", "years", "latitudes", "timestamps", "collinear", "polynomial", "mixed units"
LIMITS = "none", "projection", "linear", "none", "turnover", "ball", "none", "simplex"
STARTS = "zero", "kink", "random"
SETS = {
    "SampleAverage": dro.SampleAverage(),
    "KL": dro.KL(radius=0.2),
    "ChiSquare": dro.ChiSquare(radius=0.5),
    "CVaR": dro.CVaR(tail=0.25),
    "Spectral": dro.Spectral(lambda u: (u + jnp.maximum(4 * u - 3, 0)) / 2),
    "Groups": dro.Groups(GROUPS),
    "Wasserstein(1)": dro.Wasserstein(1.0, radius=0.1),
    "Wasserstein(2)": dro.Wasserstein(2.0, radius=0.1),
    "Adversarial": dro.Adversarial(0.1, 2, 0.0),
    "Sinkhorn": dro.Sinkhorn(dro.Gaussian(0.01), radius=0.0),
}
# The losses under which a set that moves rows has a finite risk with a conic form.
SUITABLE = {
    "Wasserstein(1)": LOSSES[1:],
    "Wasserstein(2)": ("squared", "absolute"),
    "Sinkhorn": ("squared",),
}
GROUP_OF_ROW = np.arange(ROWS) % GROUPS


def loss(params, x, y):
    target, choice = y
    score = params[0] + x @ params[1:]
    error, margin = target - score, jnp.sign(target) * score
    losses = [
        error**2,
        optax.huber_loss(error),
        jax.nn.softplus(-margin),
        jnp.abs(error),
        jnp.maximum(TAU * error, (TAU - 1) * error),
        jnp.maximum(1 - margin, 0),
    ]
    return jnp.select([choice == index for index in range(len(LOSSES))], losses)


def slopes(params):
    return params[1:]


def total(params):
    return params[1:].sum()


def turnover(params):
    return jnp.abs(params[1:] - 0.1).sum()


def length(params):
    return jnp.linalg.norm(params[1:])


def non_negative(params):
    return params.at[1:].max(0)


def simplex(params):
    return params.at[1:].set(optax.projections.projection_simplex(params[1:]))


OPTIONS = {
    "none": {},
    "projection": {"project": non_negative},
    "simplex": {"project": simplex},
    "linear": {"constraints": [dro.Constraint(slopes, -0.2, 0.5), dro.Constraint(total, 1, 1)]},
    "turnover": {"constraints": [dro.Constraint(turnover, upper=0.8)]},
    "ball": {"constraints": [dro.Constraint(length, upper=0.7)]},
}


def _convex_limits(name, w):
    return {
        "none": [],
        "projection": [w >= 0],
        "simplex": [w >= 0, cp.sum(w) == 1],
        "linear": [w >= -0.2, w <= 0.5, cp.sum(w) == 1],
        "turnover": [cp.norm1(w - 0.1) <= 0.8],
        "ball": [cp.norm(w) <= 0.7],
    }[name]


def _columns(name, rng):
    x = rng.normal(size=(ROWS, FEATURES))
    years = rng.integers(2000, 2021, ROWS)
    raw = {
        "years": [years],
        "latitudes": [48.85 + 0.02 * x[:, 0], 2.35 + 0.03 * x[:, 1]],
        "timestamps": [np.round(1.7e9 + 1e6 * x[:, 0])],
        "collinear": [x[:, 2] + 1e-3 * x[:, 0], x[:, 3] + x[:, 4]],
        "polynomial": [years, years**2],
        "mixed units": [1e-4 * x[:, 0], 1e4 * x[:, 1]],
    }
    for index, column in enumerate(raw.get(name, [])):
        x[:, index] = column
    return x


class Problem(NamedTuple):
    seed: int
    ambiguity: str
    loss: str
    columns: str
    limits: str
    start: str

    def data(self):
        rng = np.random.default_rng(self.seed)
        x = _columns(self.columns, rng)
        signal = (x - x.mean(0)) / x.std(0) @ rng.normal(size=FEATURES)
        if self.loss in ("logistic", "hinge"):
            flips = np.where(np.arange(ROWS) % 8 == 0, -1, 1)
            return x, np.where(signal + 0.5 * rng.normal(size=ROWS) > 0, flips, -flips) * 1.0
        return x, 3 + signal + 0.3 * rng.standard_t(4, ROWS)

    def solve(self):
        x, y = self.data()
        start = {
            "zero": np.zeros(FEATURES + 1),
            "kink": np.r_[y[0], np.zeros(FEATURES)],
            "random": np.random.default_rng(self.seed).normal(size=FEATURES + 1),
        }[self.start]
        labels = y, np.full(ROWS, LOSSES.index(self.loss))
        groups = GROUP_OF_ROW if self.ambiguity == "Groups" else None
        options = {"ambiguity": SETS[self.ambiguity], "groups": groups, **OPTIONS[self.limits]}
        return dro.solve(
            loss, start, jax.random.key(0), x, labels, audit=False, progress=False, **options
        )

    def _losses(self, scores, y, worsening=0):
        error, margin = y - scores, cp.multiply(np.sign(y), scores)
        size = cp.abs(error) + worsening
        return {
            "squared": lambda: cp.square(size),
            "huber": lambda: cp.huber(size) / 2,
            "logistic": lambda: cp.logistic(worsening - margin),
            "absolute": lambda: size,
            "quantile": lambda: cp.maximum(
                TAU * (error + worsening), (1 - TAU) * (worsening - error)
            ),
            "hinge": lambda: cp.pos(1 - margin + worsening),
        }[self.loss]()

    def _risk(self, scores, w, y):
        """The objective, and the constraints on its own dual variables."""
        losses, norm, t = self._losses(scores, y), cp.norm(w), cp.Variable()
        match self.ambiguity:
            case "KL":
                bounds, masses, price = cp.Variable(ROWS), cp.Variable(ROWS), cp.Variable()
                cone = cp.ExpCone(bounds - t, price * np.ones(ROWS), masses)
                return t + 0.2 * price, [bounds >= losses, cone, cp.mean(masses) <= price]
            case "ChiSquare":
                return t + (2 / ROWS) ** 0.5 * cp.norm(cp.pos(losses - t)), []
            case "CVaR":
                return cp.sum_largest(losses, ROWS // 4) / (ROWS // 4), []
            case "Spectral":
                return (cp.mean(losses) + cp.sum_largest(losses, ROWS // 4) / (ROWS // 4)) / 2, []
            case "Groups":
                return t, [cp.mean(losses[group::GROUPS]) <= t for group in range(GROUPS)]
            case "Wasserstein(2)" if self.loss == "squared":
                return cp.square(cp.norm(y - scores) / ROWS**0.5 + 0.1 * norm), []
            case "Wasserstein(1)" | "Wasserstein(2)":
                return cp.mean(losses) + 0.1 * (TAU if self.loss == "quantile" else 1) * norm, []
            case "Adversarial":
                return cp.mean(self._losses(scores, y, 0.1 * norm)), []
            case "Sinkhorn":
                return cp.mean(losses) + 0.01 * cp.sum_squares(w), []
        return cp.mean(losses), []

    def optimum(self):
        """cvxpy needs well-scaled columns, so it gets an orthonormal basis of them."""
        x, y = self.data()
        centred = x - x.mean(0)
        is_penalised = self.ambiguity in (*SUITABLE, "Adversarial") or self.limits in LIMITS[4:6]
        ridge = (0.1 if is_penalised else 1e-2 if self.columns == "collinear" else 1e-5) * np.eye(
            FEATURES
        )
        basis = np.linalg.inv(np.linalg.qr(np.r_[centred / ROWS**0.5, ridge], mode="r"))
        intercept, z = cp.Variable(), cp.Variable(FEATURES)
        value, cones = self._risk(intercept + centred @ basis @ z, basis @ z, y)
        return _minimum(value, cones + _convex_limits(self.limits, basis @ z))

    def judge(self, params):
        """The exact risk of some parameters, and how far they are from feasible."""
        (x, y), params = self.data(), np.asarray(params, np.float64)
        w = cp.Constant(params[1:])
        misses = [np.max(limit.violation()) for limit in _convex_limits(self.limits, w)]
        value, cones = self._risk(cp.Constant(params[0] + x @ params[1:]), w, y)
        return _minimum(value, cones), max(misses, default=0.0)


def _minimum(value, constraints):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return cp.Problem(cp.Minimize(value), constraints).solve(cp.CLARABEL)


def problems(each, seed=0):
    """So many problems for each set, with the other traits drawn in turn from shuffled lists."""
    rng, seeds = np.random.default_rng(seed), itertools.count(10_000 * seed)

    def spread(options):
        return [options[index % len(options)] for index in rng.permutation(each)]

    for name in SETS:
        traits = map(spread, (SUITABLE.get(name, LOSSES), COLUMNS, LIMITS, STARTS))
        for choice in zip(*traits, strict=True):
            yield Problem(next(seeds), name, *choice)
