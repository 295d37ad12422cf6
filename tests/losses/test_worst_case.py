"""The worst-case distribution and its diagnostics."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import dro_optax as dro
from references.problems import EPSILON, ridge_problems

KEY = jax.random.key(0)
PROBLEMS = ridge_problems(1)
X, THETA = PROBLEMS["linear"].x, PROBLEMS["linear"].theta
GAUSSIAN = dro.Gaussian(EPSILON)
OTHER_LINKS = {
    "exponential": jnp.exp,
    "bfloat16": lambda u: jax.lax.reduce_precision(u, 8, 7),
    "event": lambda u: jnp.where(u > 2e7, 1.0, 0.0),
    "logarithm": jnp.log,
}


def loss(name, z):
    links = [problem.link for problem in PROBLEMS.values()] + list(OTHER_LINKS.values())
    return jax.lax.switch(name, links, z @ THETA)


@functools.partial(jax.jit, static_argnames="estimator")
def _worst_case(index, key, x, **options):
    return dro.worst_case(functools.partial(loss, index), key, x, **options)


def worst_case(name, budget, key=KEY, kernel=GAUSSIAN, x=X, **options):
    index = [*PROBLEMS, *OTHER_LINKS].index(name)
    return _worst_case(index, key, x, kernel=kernel, radius=budget * EPSILON, **options)


@pytest.mark.parametrize("budget", [0.1, 20.0])
@pytest.mark.parametrize("name", ["linear", "logistic", "least squares", "newsvendor"])
def test_its_mean_loss_is_the_value_and_its_divergence_the_budget(name, budget):
    problem, worst = PROBLEMS[name], worst_case(name, budget)
    assert_allclose(worst.weights.sum(1), 1 / 16, rtol=1e-5)
    assert_allclose(np.sum(worst.weights * problem.loss(worst.samples)), worst.value, rtol=1e-4)
    assert_allclose(worst.divergence, budget, rtol=1e-3)
    assert_allclose(worst.multiplier * EPSILON, problem.solution(budget).temperature, rtol=0.05)
    assert np.all((worst.effective_sample_size > 4) & (worst.effective_sample_size < 32.01))
    assert worst.reliable


def test_it_agrees_with_sinkhorn_risk_and_draws_from_the_shifted_kernel():
    worst = worst_case("linear", 2.0)
    points, rows = worst.draw(KEY, 20_000)
    moves = (points - X[rows]) @ THETA
    assert_allclose([moves.mean(), moves.std()], [2, 1], rtol=0.03)
    risk = dro.sinkhorn_risk(PROBLEMS["logistic"].loss, KEY, X, kernel=GAUSSIAN, radius=EPSILON)
    assert_allclose(worst_case("logistic", 1.0).value, risk, rtol=1e-5)


@pytest.mark.parametrize("options", [{}, {"estimator": dro.Multilevel(5)}])
def test_the_standard_error_matches_the_spread_over_keys(options):
    runs = [worst_case("least squares", 0.1, key, **options) for key in jax.random.split(KEY, 100)]
    reported = np.sqrt(np.mean([run.standard_error**2 for run in runs]))
    assert_allclose(reported, np.std([run.value for run in runs]), rtol=0.3)
    assert np.mean([run.reliable for run in runs]) > 0.9


@pytest.mark.parametrize("name", ["linear", "logistic", "least squares"])
def test_plain_samples_cannot_support_a_large_budget(name):
    worst = worst_case(name, 5.0, estimator=dro.Multilevel(5))
    assert not worst.reliable
    assert "biased" in worst.cause
    assert worst.multiplier == 0


def test_without_refinement_a_saddle_is_flagged_and_a_bowl_is_not():
    def examine(curvatures):
        x, ball = np.zeros((16, 128)), {"kernel": dro.Gaussian(1.0), "radius": 20.0}
        ball["estimator"] = dro.ImportanceSampling(refine=False)
        return dro.worst_case(lambda z: z**2 @ curvatures, KEY, x, **ball).doubt

    bowl, saddle = np.ones(128), np.linspace(-1, 1, 128)
    doubts = jax.jit(jax.vmap(examine))(np.array([bowl, saddle]))
    assert doubts.tolist() == [dro.Doubt.NONE, dro.Doubt.BIAS]


@pytest.mark.parametrize(
    ("name", "offset", "deviation", "doubt"),
    [
        ("linear", 1e7, 0.01, dro.Doubt.ROUNDING),
        ("linear", 1e3, 0.01, dro.Doubt.NONE),
        ("event", 1e7, 0.01, dro.Doubt.ROUNDING),
        ("bfloat16", 0.0, 0.001, dro.Doubt.ROUNDING),
        ("bfloat16", 0.0, 0.5, dro.Doubt.NONE),
        ("logarithm", 0.0, 0.5, dro.Doubt.NOT_A_NUMBER),
    ],
)
def test_the_cause_of_an_unreliable_value_is_named(name, offset, deviation, doubt):
    kernel = dro.Gaussian(deviation**2)
    worst = worst_case(name, 2 * kernel.epsilon / EPSILON, kernel=kernel, x=X + offset)
    assert (worst.doubt, worst.cause) == (doubt, doubt.advice)
    assert worst.reliable == (doubt == dro.Doubt.NONE)


def test_an_infinite_dual_is_not_reliable():
    critical = 2 * THETA @ THETA
    assert worst_case("least squares", 0.0, multiplier=1.1 * critical).reliable
    for worst in (
        worst_case("least squares", 0.0, multiplier=0.99 * critical),
        worst_case("exponential", 0.0, multiplier=1e6),
        worst_case("least squares", 1e-3, kernel=dro.Laplace(0.01)),
    ):
        assert not worst.finite
        assert not worst.reliable
        assert "infinite" in worst.cause
    assert worst_case("logistic", 0.01, kernel=dro.Laplace(0.01)).reliable
    assert worst_case("exponential", 0.0).reliable
