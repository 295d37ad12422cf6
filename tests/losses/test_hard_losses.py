"""Losses that no one line explains: saddles, rare events, trained networks and black boxes."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_digits
from sklearn.neural_network import MLPClassifier

import dro_optax as dro
from references import chains, exact
from references.problems import EPSILON, boosted_stumps, event_problem

pytestmark = pytest.mark.usefixtures("optimized")
KEYS = jax.random.split(jax.random.key(0), 4)
GAUSSIAN = dro.Gaussian(EPSILON)
DEFAULT, WIDTH = dro.ImportanceSampling(), 96
CENTRES = np.random.default_rng(0).normal(size=(8, WIDTH)) / 20
CURVATURES = {"saddle": np.linspace(1, -1, WIDTH), "bowl": 1.0 * (np.arange(WIDTH) < 16)}


def error(risk, truth, keys=KEYS):
    return (np.mean([risk(key) for key in keys]) - truth.value) / truth.premium


@functools.partial(jax.jit, static_argnames="estimator")
@jax.value_and_grad
def quadratic_risk(curvatures, key, budget, estimator):
    ball = {"kernel": GAUSSIAN, "radius": budget * EPSILON, "estimator": estimator}
    return dro.sinkhorn_risk(lambda z: z**2 @ curvatures / 2, key, CENTRES, **ball)


@pytest.mark.parametrize("budget", [5.0, 20.0])
@pytest.mark.parametrize("name", CURVATURES)
@pytest.mark.parametrize(("estimator", "tolerance"), [(DEFAULT, 0.05), (dro.Annealed(), 0.02)])
def test_curvature_in_many_directions(estimator, tolerance, name, budget):
    curvatures, keys = CURVATURES[name], KEYS if estimator == DEFAULT else KEYS[:1]
    truth = exact.minimize_dual(exact.quadratic(CENTRES, curvatures, EPSILON), budget, EPSILON)
    runs = [quadratic_risk(curvatures, key, budget, estimator) for key in keys]
    assert abs(error(lambda run: run[0], truth, runs)) < tolerance
    # The risk is proportional to the loss, so its derivative along the curvatures is itself.
    assert_allclose(np.mean([run[1] @ curvatures for run in runs]), truth.value, rtol=0.2)


@jax.jit
def event_risk(key, x, theta, epsilon, budget):
    ball = {"kernel": dro.Gaussian(epsilon), "radius": budget * epsilon}
    return dro.sinkhorn_risk(lambda z: 1.0 * (z @ theta < 0), key, x, **ball)


@pytest.mark.parametrize("budget", [0.1, 5.0, 20.0])
@pytest.mark.parametrize("margin", [4.0, 9.0])
def test_the_probability_of_a_rare_event(margin, budget):
    problem = event_problem(10, margin)
    risk = functools.partial(
        event_risk, x=problem.x, theta=problem.theta, epsilon=EPSILON, budget=budget
    )
    assert abs(error(risk, problem.solution(budget))) < 0.05


def test_an_event_of_one_feature_among_ten():
    x = np.random.default_rng(0).normal(size=(16, 10)) * 0.3 + 2.8 * np.eye(1, 10)
    truth = exact.minimize_dual(exact.event(x[:, 0] / 0.3), 5.0)
    assert abs(error(lambda key: event_risk(key, x, np.eye(10)[0], 0.09, 5.0), truth)) < 0.05


@pytest.fixture(scope="module")
def classifier():
    images, labels = load_digits(return_X_y=True)
    with warnings.catch_warnings(action="ignore"):  # that it has not converged
        model = MLPClassifier((32, 32), learning_rate_init=0.02, max_iter=15, random_state=0)
        model.fit(images[16:] / 16, labels[16:])
    layers = jax.tree.map(np.float32, list(zip(model.coefs_, model.intercepts_, strict=True)))
    return layers, np.float32(images[:16] / 16), labels[:16]


def network(layers, images, labels, mantissa_bits=23):
    rounded = functools.partial(
        jax.lax.reduce_precision, exponent_bits=8, mantissa_bits=mantissa_bits
    )
    for matrix, bias in layers:
        logits = rounded(images) @ rounded(matrix) + bias[None]
        images = jax.nn.relu(logits)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


def test_a_trained_classifier_with_products_rounded_as_on_a_tpu(classifier):
    layers, x, y = classifier
    budgets = [2.0, 7.0]
    truths = chains.risks(functools.partial(network, layers), x, y, 0.1, budgets, pace=0.01)

    @jax.jit
    @jax.value_and_grad
    def risk(layers, key, budget):
        loss = functools.partial(network, layers, mantissa_bits=7)
        return dro.sinkhorn_risk(loss, key, x, y, kernel=dro.Gaussian(0.01), radius=0.01 * budget)

    for budget, truth in zip(budgets, truths, strict=True):
        runs = [risk(layers, key, budget) for key in KEYS]
        assert -0.05 < error(lambda run: run[0], truth, runs) < 0.1
        assert all(np.isfinite(leaf).all() and leaf.any() for leaf in jax.tree.leaves(runs))


def test_resampled_points_give_an_unbiased_gradient(classifier):
    layers, x, y = classifier

    def run(count):
        estimator = dro.ImportanceSampling(refine=False, gradient_samples=count)
        ball = {"kernel": dro.Gaussian(0.01), "radius": 0.05, "estimator": estimator}

        @jax.jit
        @jax.value_and_grad
        def risk(first, key):
            loss = functools.partial(network, [(first, layers[0][1]), *layers[1:]])
            return dro.sinkhorn_risk(loss, key, x, y, **ball)

        runs = [risk(layers[0][0], key) for key in jax.random.split(KEYS[0], 16)]
        return [run[0] for run in runs], np.array([run[1].ravel() for run in runs])

    (values, few), (same_values, every) = run(None), run(32)
    assert_allclose(values, same_values, rtol=1e-5)
    misses = few - every
    # Noise shrinks by √16 in the mean, and a bias would not.
    assert 0 < np.linalg.norm(misses.mean(0)) < 0.35 * np.linalg.norm(misses, axis=1).mean()


def test_annealing_at_a_fixed_multiplier_under_a_laplace_kernel():
    a, temperature = np.array([1.0, 0.5, 0.2]), 0.15
    ball = {"kernel": dro.Laplace(0.1), "multiplier": 1.5, "estimator": dro.Annealed(16, 48)}
    risk = jax.jit(lambda x: dro.sinkhorn_risk(lambda z: z @ a, KEYS[0], x, **ball))
    expected = -temperature * np.log1p(-((0.1 * a / temperature) ** 2)).sum()
    assert_allclose(risk(np.zeros((16, 3))), expected, rtol=0.03)


@pytest.mark.parametrize("estimator", [DEFAULT, dro.MonteCarlo(256)], ids=str)
def test_boosted_stumps_behind_a_callback(estimator):
    loss, x, phi = boosted_stumps(5, rows=15)
    truth = exact.minimize_dual(phi, 1.0)
    options = {"kernel": GAUSSIAN, "radius": EPSILON, "estimator": estimator, "chunk_size": 2000}
    worst = jax.jit(lambda x: dro.worst_case(loss, KEYS[0], x, **options))(x)
    assert abs(worst.value - truth.value) < 0.05 * truth.premium
    assert worst.reliable
    losses = loss(worst.samples.reshape(-1, 5))
    assert abs(worst.weights.ravel() @ losses - truth.value) < 0.07 * truth.premium


def test_a_loss_that_jax_cannot_differentiate_backwards():
    def doubled(z):
        return jax.lax.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 1, 2 * c[1]), (0, z))[1]

    ball = {"kernel": GAUSSIAN, "radius": 0.5}
    shape = jax.eval_shape(lambda x: dro.worst_case(doubled, KEYS[0], x, **ball), jnp.zeros(4))
    assert shape.samples.shape == (4, 32)
    with pytest.raises(ValueError, match="this loss has none"):
        dro.sinkhorn_risk(doubled, KEYS[0], jnp.zeros(4), **ball, estimator=dro.MeanShift())
