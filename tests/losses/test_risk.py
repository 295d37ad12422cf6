"""sinkhorn_risk on input as users bring it, and its other estimators and paths."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import dro_optax as dro
from references import exact

KEY = jax.random.key(0)
X = np.random.default_rng(0).integers(-3, 4, size=(6, 4))
LABELS = np.array([0, 1, 2, 0, 1, 2])
MATRIX = np.random.default_rng(1).normal(size=(4, 3)).astype(np.float32)
ESTIMATORS = [dro.ImportanceSampling(32), dro.MonteCarlo(32), dro.Multilevel(2)]
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def classifier(x, labels):
    return cross_entropy(x @ MATRIX, labels)


def risk(loss=classifier, x=X, y=LABELS, key=KEY, **options):
    options = {"kernel": dro.Gaussian(0.1), "radius": 0.05} | options
    return dro.sinkhorn_risk(loss, key, x, y, **options)


def test_lists_integers_and_narrow_floats_behave_as_floats():
    expected = risk(x=jnp.asarray(X, jnp.float32))
    for x in (X, X.tolist(), X.astype(np.float64), jnp.asarray(X, jnp.bfloat16)):
        assert risk(x=x, y=LABELS.tolist()) == expected


def test_pytrees_move_like_their_flat_features_and_labels_stay():
    def loss(x, y):
        assert y["label"].dtype == jnp.int32
        return classifier(jnp.hstack([x["a"][:, None], x["b"][0][:, 0]]), y["label"])

    tree = {"a": X[:, 0], "b": (X[:, None, 1:],)}
    assert_allclose(risk(loss, tree, {"label": LABELS}), risk(), rtol=1e-6)


def test_keys_and_batch_sizes():
    plain = dro.MonteCarlo(32)
    assert risk() == risk() == risk(key=jax.random.PRNGKey(0)) != risk(key=jax.random.key(1))
    for rows in (6, 5000):
        x = np.full((rows, 4), rows)
        value = risk(
            lambda z, centre=rows: (z - centre) ** 2 @ jnp.ones(4),
            x,
            None,
            radius=0,
            estimator=plain,
        )
        assert_allclose(value, 0.4, rtol=2 / rows**0.5 / 4 + 0.01)


def test_rows_that_share_noise_are_uncorrelated():
    x, plain = np.zeros((5000, 4)), dro.MonteCarlo(32)
    assert (
        abs(risk(lambda z: z[:, 0], x, None, radius=0, estimator=plain)) < 4 * (0.1 / 160e3) ** 0.5
    )


def test_masks_and_weights():
    where = np.arange(6) > 1
    dirty = np.where(where[:, None], X, np.nan)
    value, gradient = jax.value_and_grad(
        lambda w: risk(lambda z: z @ w, dirty, None, where=where, weights=[1, 1, 1, 1, 1, 5])
    )(MATRIX[:, 0])
    mean, norm = np.average(X[2:], 0, [1, 1, 1, 5]), np.linalg.norm(MATRIX[:, 0])
    assert_allclose(value, mean @ MATRIX[:, 0] + norm * 0.1**0.5, rtol=1e-5)
    assert_allclose(gradient, mean + MATRIX[:, 0] / norm * 0.1**0.5, atol=1e-4)
    assert np.isnan(risk(x=dirty))


def test_jit_vmap_and_grad_over_a_traced_kernel():
    def value(epsilon, x):
        return risk(
            lambda z: z @ MATRIX[:, 0], x, None, kernel=dro.Gaussian(epsilon), multiplier=2.0
        )

    sweep = jax.jit(jax.vmap(jax.value_and_grad(value, (0, 1)), (0, None)))
    values, (by_epsilon, by_x) = sweep(jnp.array([0.01, 1.0]), X * 1.0)
    a = MATRIX[:, 0]
    assert_allclose(values, 0.1 + X.mean(0) @ a + a @ a / 4, rtol=1e-5)
    assert_allclose(by_epsilon, 0, atol=1e-3)
    assert_allclose(by_x, np.broadcast_to(a / 6, by_x.shape), rtol=1e-4)


def test_chunks_change_neither_value_nor_gradient():
    def loss(matrix, chunk_size):
        def model(z, labels):
            assert len(z) <= (chunk_size or np.inf)
            return cross_entropy(z @ matrix, labels)

        return risk(model, chunk_size=chunk_size)

    whole, chunked = (jax.value_and_grad(loss)(MATRIX, size) for size in (None, 40))
    for a, b in zip(whole, chunked, strict=True):
        assert_allclose(a, b, rtol=1e-4, atol=1e-5)


def test_a_huge_batch_is_chunked_by_default():
    def loss(w, x):
        return risk(lambda z: z @ w, x, None, estimator=dro.MonteCarlo(1024))

    shapes = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(512,), (10_000, 512)])
    memory = jax.jit(jax.grad(loss)).lower(*shapes).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 1e9


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=str)
def test_the_linear_path_equals_the_general_one(estimator):
    # With one row there is no noise to share, so both paths see the same draws.
    kernel = dro.Gaussian(0.1, scale=[1, 2, 0, 1])
    options = {
        "x": X[:1],
        "y": LABELS[:1],
        "kernel": kernel,
        "estimator": estimator,
        "multiplier": 3,
    }

    def general(matrix):
        return risk(lambda z, y: cross_entropy(z @ matrix, y), **options)

    def fast(matrix):
        return risk(cross_entropy, linear=matrix, **options)

    for a, b in zip(
        *(jax.jit(jax.value_and_grad(f))(MATRIX) for f in (general, fast)), strict=True
    ):
        assert_allclose(a, b, rtol=1e-3, atol=1e-4)


def test_the_linear_path_solves_least_squares():
    theta = MATRIX[:, 0]
    variance = 0.1 * theta @ theta
    expected = exact.minimize_dual(
        exact.least_squares(X @ theta - LABELS, variance), 5, 2 * variance
    )
    value = risk(lambda output, y: (output - y) ** 2, linear=theta, radius=0.5)
    assert_allclose(value, expected.value, rtol=2e-3)


class Network(nnx.Module):
    def __init__(self, rngs):
        self.first, self.last = nnx.Linear(4, 4, rngs=rngs), nnx.Linear(4, 3, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        assert x.ndim == 2
        return self.last(self.dropout(self.norm(self.first(x))))


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=str)
def test_dropout_and_batch_norm_by_the_documented_recipe(estimator):
    def objective(model):
        model(X * 1.0)

        def loss(x, labels):
            copy = nnx.clone(model)
            copy.norm.use_running_average = True
            return cross_entropy(copy(x), labels)

        return risk(loss, estimator=estimator)

    model, clean = Network(nnx.Rngs(0)), Network(nnx.Rngs(0))
    gradients = jax.tree.leaves(nnx.jit(nnx.grad(objective))(model))
    assert all(np.isfinite(leaf).all() and leaf.any() for leaf in gradients)
    clean(X * 1.0)
    assert_allclose(model.norm.mean[...], clean.norm.mean[...], rtol=1e-5)


def test_strict_promotion_and_debug_nans():
    with jax.numpy_dtype_promotion("strict"), jax.debug_nans(True):
        for radius in (0.0, 0.05):
            gradient = jax.grad(lambda w, r=radius: risk(lambda z: z @ w, y=None, radius=r))
            assert np.isfinite(gradient(MATRIX[:, 0])).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": lambda x, y: classifier(x, y).mean()}, "Leave out the mean"),
        ({"loss": lambda x, y: x[:, :1] - y}, "broadcast"),
        ({"y": LABELS[:5]}, r"same, non-empty batch size.*'x': \(6, 4\), 'y': \(5,\)"),
        ({"radius": -0.1}, "radius must be at least 0"),
        ({"linear": MATRIX.T}, "linear must have 4 rows"),
        ({"linear": MATRIX, "kernel": dro.Laplace(0.1)}, "linear needs a Gaussian"),
        ({"kernel": 0.1}, "kernel must be a dro.Kernel"),
        ({"key": 0}, "key must be one key"),
        ({"key": X}, "comes before x"),
        ({"x": KEY}, "random key where numbers belong"),
        ({"loss": lambda x, y: x @ MATRIX}, "reduce over the others"),
        ({"loss": lambda x, y: (classifier(x, y), {})}, "a call of their own"),
        ({"loss": lambda x: classifier(x, LABELS), "y": None}, "per-row arrays as y"),
        ({"estimator": 32}, "estimator must be"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        risk(**options)


@pytest.mark.parametrize(
    "build", [dro.MonteCarlo, dro.ImportanceSampling, dro.Multilevel, dro.Annealed, dro.MeanShift]
)
@pytest.mark.parametrize("count", [-1, 2.5, 2**21])
def test_counts_past_the_limits_are_refused(build, count):
    with pytest.raises(ValueError, match="static integer from"):
        build(count)


@pytest.mark.parametrize(
    ("function", "shape", "message"),
    [(dro.sinkhorn_risk, (1, 2**26), "fewer samples"), (dro.worst_case, (2**20, 64), "fewer rows")],
)
def test_sizes_past_the_limits_are_refused_while_tracing(function, shape, message):
    def evaluate(x):
        return function(lambda z: z[:, 0], KEY, x, kernel=dro.Gaussian(0.1), radius=0)

    with pytest.raises(ValueError, match=message):
        jax.eval_shape(evaluate, jax.ShapeDtypeStruct(shape, jnp.float32))


@pytest.mark.parametrize("build", [dro.MonteCarlo, dro.ImportanceSampling, dro.Annealed])
def test_the_stated_limit_on_samples_of_an_image(build):
    def evaluate(count):
        image = jax.ShapeDtypeStruct((1, 224, 224, 3), jnp.float32)
        options = {"y": None, "estimator": build(count)}
        return jax.eval_shape(lambda x: risk(lambda z: z[:, 0, 0, 0], x, **options), image)

    assert evaluate(7000).shape == ()
    with pytest.raises(ValueError, match="fewer samples"):
        evaluate(7200)
