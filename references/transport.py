"""Wasserstein and adversarial risks in float64, from convex programs, duals and attacks."""

import functools

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import optimize

# At its default of 1e-8, the solver warns about pieces that no row goes to.
_TOLERANCES = dict.fromkeys(["tol_gap_abs", "tol_gap_rel", "tol_feas"], 1e-7)


def _in_box(moves, x, lower, upper, mass=1.0):
    """Constraints on moves [rows, width] that carry a share `mass` of their rows."""
    low, high = (np.broadcast_to(bound, x.shape[1:]) for bound in (lower, upper))
    columns = range(x.shape[1])
    return [
        *(moves[:, j] >= cp.multiply(mass, low[j] - x[:, j]) for j in columns if low[j] > -np.inf),
        *(moves[:, j] <= cp.multiply(mass, high[j] - x[:, j]) for j in columns if high[j] < np.inf),
    ]


def _maximize(objective, constraints) -> float:
    return cp.Problem(cp.Maximize(objective), constraints).solve("CLARABEL", **_TOLERANCES)


def max_affine(slopes, offsets, x, *, p, radius, order=2, lower=-np.inf, upper=np.inf) -> float:
    """The Wasserstein risk of max_k slopes[k]·z + offsets[k], for p = 1 or 2.

    Each row sends a share of its mass to each piece, and the variables are share times move.
    """
    shares = cp.Variable((len(x), len(slopes)), nonneg=True)
    costs = cp.Variable(shares.shape, nonneg=True)
    total = cp.sum(cp.multiply(shares, x @ slopes.T + offsets))
    constraints = [cp.sum(shares, 1) == 1, cp.sum(costs) <= len(x) * radius**p]
    for k, slope in enumerate(slopes):
        moves, lengths = cp.Variable(x.shape), cp.Variable(len(x))
        share, cost = shares[:, k], costs[:, k]
        total += cp.sum(moves @ slope)
        constraints += [
            cp.norm(moves, order, 1) <= lengths,
            *_in_box(moves, x, lower, upper, share),
        ]
        squares = cp.SOC(cost + share, cp.vstack([2 * lengths, cost - share]))
        constraints.append(lengths <= cost if p == 1 else squares)
    return _maximize(total / len(x), constraints)


def min_affine(slopes, offsets, x, *, p, radius, order=2, lower=-np.inf, upper=np.inf) -> float:
    """The same for the concave min_k, where no row is split. p = ∞ is the adversarial risk."""
    moves = cp.Variable(x.shape)
    spent = cp.norm(cp.norm(moves, order, 1), p) / len(x) ** (1 / p)
    losses = cp.min((x + moves) @ slopes.T + offsets[None], 1)
    return _maximize(cp.mean(losses), [spent <= radius, *_in_box(moves, x, lower, upper)])


def max_affine_attack(slopes, offsets, x, **ball) -> float:
    """The adversarial risk of max_k, by each row's best move for each piece."""
    lower, upper = ball.get("lower", -np.inf), ball.get("upper", np.inf)
    pieces = []
    for slope, offset in zip(slopes, offsets, strict=True):
        moves = cp.Variable(x.shape)
        inside = cp.norm(moves, ball["order"], 1) <= ball["radius"]
        _maximize(cp.sum(moves @ slope), [inside, *_in_box(moves, x, lower, upper)])
        pieces.append((x + moves.value) @ slope + offset)
    return np.max(pieces, 0).mean()


def dual_risk(gains, costs, budget: float) -> float:
    """min over λ of λ·budget + the mean over rows of the best gain − λ·cost, on [rows, ..., moves].

    The axes between are summed: they are the terms of a separable loss.
    """

    def dual(log_price):
        best = np.max(gains - np.exp(log_price) * costs, -1)
        return np.exp(log_price) * budget + best.sum() / len(best)

    options = {"bounds": (-12, 12), "method": "bounded", "options": {"xatol": 1e-9}}
    return optimize.minimize_scalar(dual, **options).fun


def separable(terms, x, *, p, radius, lower=-np.inf, upper=np.inf, farthest=8.0) -> float:
    """The Wasserstein risk of terms(z).sum(-1) with order = p, on a fine grid for each feature."""
    points = np.clip(x + np.linspace(-farthest, farthest, 801)[:, None, None], lower, upper)
    gains, costs = (np.moveaxis(a, 0, -1) for a in (terms(points), np.abs(points - x) ** p))
    return dual_risk(gains, costs, radius**p)


@functools.partial(jax.jit, static_argnames=("order", "restarts", "steps"))
def targeted_pgd(logits, x, y, radius, order, lower=-np.inf, upper=np.inf, restarts=2, steps=60):
    """Each row's highest cross-entropy under attacks on every class, from random starts.

    An attack raises its class's margin, and for its last quarter the cross-entropy itself.
    `logits` is a `jax.tree_util.Partial`.
    """
    classes = logits(x).shape[1]
    count = classes * restarts
    points, labels = jnp.repeat(x, count, 0), jnp.repeat(y, count)
    targets = jnp.tile(jnp.arange(classes), len(x) * restarts)
    signs = jax.nn.one_hot(targets, classes) - jax.nn.one_hot(labels, classes)

    def project(moves):
        if order == 2:
            moves *= jnp.minimum(
                1, radius / (jnp.linalg.norm(moves, axis=1, keepdims=True) + 1e-30)
            )
        return jnp.clip(points + jnp.clip(moves, -radius, radius), lower, upper)

    def objective(z, is_late):
        losses = optax.softmax_cross_entropy_with_integer_labels(logits(z), labels)
        margins = jnp.sum(signs * logits(z), 1)
        return jnp.where(is_late | (targets == labels), losses, margins).sum(), losses

    def step(state, progress):
        z, best = state
        slope, losses = jax.grad(objective, has_aux=True)(z, progress >= 0.75)
        slope = jnp.where(jnp.where(slope < 0, z <= lower, z >= upper), 0, slope)
        length = jnp.linalg.norm(slope, axis=1, keepdims=True) if order == 2 else jnp.abs(slope)
        z += radius / 2 * (1 - progress) * slope / (length + 1e-30)
        return (project(z - points), jnp.maximum(best, losses)), None

    start = project(radius * jax.random.uniform(jax.random.key(1), points.shape, x.dtype, -1, 1))
    progress = jnp.linspace(0, 1, steps, endpoint=False)
    best = jax.lax.scan(step, (start, jnp.zeros(len(points))), progress)[0][1]
    return best.reshape(len(x), count).max(1)
