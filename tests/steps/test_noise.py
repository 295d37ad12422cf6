import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dro_optax as dro
from tests.steps.helpers import EXACT, normal, polar64, run, stream

pytestmark = pytest.mark.usefixtures("optimized")
SIGNAL = 3 * np.outer(normal(6), normal(8, seed=1))


def momentum_errors(noise, momentum, nesterov):
    """The true nuclear norm of the noise in the average, at every step."""
    averages = []
    for count in range(1, len(noise) + 1):
        terms = [*noise[:count], *[noise[count - 1]] * nesterov]
        averages.append(np.average(terms, 0, momentum ** np.arange(len(terms))[::-1]))
    return polar64(averages)[1]


@pytest.mark.parametrize(("momentum", "nesterov"), [(0.0, False), (0.9, True)])
@pytest.mark.parametrize("estimator", [dro.GradientNoise(1.0), dro.MicrobatchNoise(0.5)], ids=str)
def test_radius_tracks_the_true_error(estimator, momentum, nesterov):
    noise = normal(300, 2, 6, 8)
    tx = dro.scale_by_shrinkage(estimator, 1.0, momentum=momentum, nesterov=nesterov)
    radius = stream(tx, SIGNAL + noise.mean(1), SIGNAL + noise).radius
    errors = momentum_errors(noise.mean(1), momentum, nesterov)
    assert radius[40:].mean() == pytest.approx(errors[40:].mean(), rel=0.07)


def test_gradient_noise_is_zero_on_a_steady_gradient():
    tx = dro.scale_by_running_norm(radius=dro.GradientNoise(), momentum=0.9)
    info = stream(tx, np.stack([SIGNAL] * 40))
    np.testing.assert_allclose(info.length, 1, atol=1e-4)


@pytest.mark.parametrize("radius", [0.0, dro.GradientNoise()])
def test_no_default_stalls_when_noise_dominates(radius):
    info = stream(dro.drosd(0.02, radius=radius), 100 * normal(300, 6, 8) + SIGNAL)
    assert info.length.min() > 0.1
    assert info.length.mean() > 0.4


@pytest.mark.parametrize(
    ("confidence", "rows", "coverage", "law"),
    [(0.5, 2, 0.5, "t"), (0.875, 8, 0.875, "low rank"), (0.8, 16, 0.875, "t"), (0.7, 6, 0.75, "")],
)
def test_microbatch_coverage(confidence, rows, coverage, law):
    rng, shape = np.random.default_rng(0), (4000, 3, 4)
    noise = rng.standard_t(2, (rows, *shape)) if law == "t" else rng.normal(size=(rows, *shape))
    if law == "low rank":
        noise = noise[..., :1] * rng.normal(size=(rows, 4000, 1, 4))
    samples = (SIGNAL[:3, :4] + noise).astype(np.float32)
    tx = dro.scale_by_shrinkage(dro.MicrobatchNoise(confidence), 1.0, norm=EXACT)
    _, state = run(tx, samples.mean(0), sample_grads=samples)
    covered = polar64(noise.mean(0))[1] <= dro.step_info(state).radius
    assert covered.mean() == pytest.approx(coverage, abs=0.025)


def test_microbatches_inside_drosd_after_clipping():
    params = {"kernel": normal(6, 8), "bias": normal(8)}

    def loss(params, x):
        return jnp.mean((x @ params["kernel"] + params["bias"][None]) ** 2)

    samples = jax.vmap(jax.grad(loss), (None, 0))(params, normal(4, 32, 6))
    grads = jax.tree.map(lambda x: x.mean(0), samples)
    tx = dro.drosd(0.02, radius=dro.MicrobatchNoise(0.75))
    plain, clipped = (
        dro.step_info(run(each, grads, sample_grads=samples)[1]).length["kernel"]
        for each in (tx, optax.chain(optax.clip_by_global_norm(1e-3), tx))
    )
    assert 0.3 < plain < 0.9
    assert clipped == pytest.approx(float(plain), rel=1e-4)


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (None, "needs update"),
        ({"other": np.zeros((4, 2, 3))}, "no entry for 'w'"),
        ({"w": np.zeros((2, 3))}, "must have shape"),
        ({"w": np.zeros((1, 2, 3))}, "k ≥ 2"),
        ({"w": np.zeros((4, 2, 3))}, "at least 16 rows"),
    ],
)
def test_bad_samples(samples, message):
    tx = dro.scale_by_shrinkage(dro.MicrobatchNoise(0.9), 1.0)
    with pytest.raises(ValueError, match=message):
        run(tx, {"w": np.ones((2, 3))}, sample_grads=samples)
