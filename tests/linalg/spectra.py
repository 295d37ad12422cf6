"""Test matrices, and the accuracy contract checked against a float64 SVD."""

import functools

import numpy as np
from sklearn.datasets import load_digits


def orthonormal(rng, rows, columns, complex_=False):
    x = rng.standard_normal((rows, columns))
    return np.linalg.qr(x + 1j * rng.standard_normal(x.shape) if complex_ else x)[0]


def digits_momentum(rng, rows, columns, steps):
    """The momentum of a tanh network's middle layer, while that trains on the digits."""
    x, y = load_digits(return_X_y=True)
    sizes = [(64, rows), (rows, columns), (columns, 10)]
    first, middle, last = (rng.standard_normal(size) / np.sqrt(size[0]) for size in sizes)
    momentum = 0
    for batch in np.split(np.arange(512), steps):
        inputs = np.tanh(x[batch] / 16 @ first)
        hidden = np.tanh(inputs @ middle)
        odds = np.exp(hidden @ last)
        errors = odds / odds.sum(1, keepdims=True) - np.eye(10)[y[batch]]
        momentum = 0.9 * momentum + inputs.T @ (errors @ last.T * (1 - hidden**2)) / len(batch)
        middle = middle - 0.1 * momentum
    return momentum


@functools.cache
def hard_matrices(rows, columns, complex_=False, seed=0):
    rng = np.random.default_rng(seed)
    rank = min(rows, columns)
    index = np.arange(rank)
    spectra = {
        "flat": np.ones(rank),
        "power law": 1 / (1 + index),
        "steep power law": 1 / (1 + index) ** 2,
        "exponential": 10 ** (-6 * index / rank),
        "rank one": 1.0 * (index < 1),
        "low rank": 1.0 * (index < 3),
        "at the floor": np.where(index == 0, 1, 0.00201 * (index < 8)),
    }
    u, v = (orthonormal(rng, size, rank, complex_) for size in (rows, columns))
    matrices = {name: u * values @ v.conj().T for name, values in spectra.items()}
    return matrices | {
        "gaussian": rng.standard_normal((rows, columns)),
        "gradient": digits_momentum(rng, rows, columns, steps=1),
        "momentum": digits_momentum(rng, rows, columns, steps=16),
        "constant": np.ones((rows, columns)),
        "diagonal": np.eye(rows, columns) * 0.5 ** np.minimum(np.arange(columns), 20),
    }


def assert_contract(x, factor, tolerance, *, rounding=0.0, stray=0.01, name=""):
    """`stray` bounds the part of the factor that is not U·diag(f)·Vᴴ with f(0) = 0."""
    wide = np.complex128 if np.iscomplexobj(x) else np.float64
    x, factor = (np.asarray(a).astype(wide) for a in (x, factor))
    u, values, vh = np.linalg.svd(x, full_matrices=False)
    core = u.conj().T @ factor @ vh.conj().T
    gains = core.diagonal().real
    covered = values >= 0.002 * np.linalg.norm(values)
    assert np.linalg.norm(factor, 2) <= 1 + tolerance + rounding, name
    assert gains[covered].min() >= 1 - tolerance - rounding, name
    # Far below the floor, rounding decides which singular vector is which.
    present = values > 1e-7 * values[0]
    faint = present & (values < 1e-3 * values[0])
    allowed = np.diag(present) | np.outer(faint, faint)
    assert np.linalg.norm(factor - u @ (allowed * core) @ vh, 2) <= stray, name
