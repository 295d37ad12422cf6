"""Robust linear models as scikit-learn estimators. They need the `sklearn` extra."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from scipy import special
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from dro_optax._common.checks import check_scalar
from dro_optax.losses.ambiguity import AmbiguitySet, check_ambiguity
from dro_optax.losses.pytree_dataclass import match_columns
from dro_optax.losses.wasserstein.risk import Wasserstein
from dro_optax.solving.inputs import clean_data, with_radius
from dro_optax.solving.programs import arithmetic
from dro_optax.solving.solve import solve

__all__ = ["RobustClassifier", "RobustRegressor"]

_DEFAULT_RADIUS = 0.01


def _logistic(scores: Array, labels: Array) -> Array:
    if scores.shape[1] == 1:
        return jax.nn.softplus(jnp.where(labels == 1, -scores[:, 0], scores[:, 0]))
    return jax.nn.logsumexp(scores - jnp.take_along_axis(scores, labels[:, None], 1), 1)


def _hinge(scores: Array, labels: Array) -> Array:
    if scores.shape[1] == 1:
        return jnp.maximum(1 - jnp.where(labels == 1, scores[:, 0], -scores[:, 0]), 0)
    margins = 1 - jax.nn.one_hot(labels, scores.shape[1], dtype=scores.dtype)
    return jnp.max(margins + scores - jnp.take_along_axis(scores, labels[:, None], 1), 1)


def _squared(scores: Array, targets: Array, _: Array) -> Array:
    return (targets - scores[:, 0]) ** 2


def _absolute(scores: Array, targets: Array, _: Array) -> Array:
    return jnp.abs(targets - scores[:, 0])


def _huber(scores: Array, targets: Array, delta: Array) -> Array:
    size = jnp.abs(targets - scores[:, 0])
    return jnp.where(size <= delta, size**2 / 2, delta * (size - delta / 2))


def _quantile(scores: Array, targets: Array, level: Array) -> Array:
    errors = targets - scores[:, 0]
    return jnp.maximum(level * errors, (level - 1) * errors)


@dataclasses.dataclass(frozen=True)
class _LinearLoss:
    """Compares equal from one fit to the next, so that they share their compilation."""

    of_scores: Callable[..., Array]
    closes_over_nothing = True

    def __call__(self, params: dict[str, Array], scores: Array, y: tuple[Array, ...]) -> Array:
        if "intercept" in params:
            scores = scores + params["intercept"][None]
        return self.of_scores(scores, *y)


def _coefficients(params: dict[str, Array]) -> Array:
    return params["coefficients"]


def _padded_size(rows: int) -> int:
    """A power of two or, where rows cost more than compiling does, a quarter step between two."""
    step = 1 << (rows - 1).bit_length()
    step = max(step, 64) if step <= 4096 else step // 8
    return -(-rows // step) * step


class _RobustLinearModel(BaseEstimator):
    _losses: ClassVar[dict[str, Callable[..., Array]]]
    loss: Any
    ambiguity: AmbiguitySet | None
    radius: float | None
    fit_intercept: bool
    random_state: Any

    def _greatest_slope(self) -> float | None:
        """Of the loss in its score; None for the squared error."""
        return 1.0

    def _choose_set(self, raw_x: Any) -> AmbiguitySet:
        slope, ambiguity = self._greatest_slope(), self.ambiguity
        if ambiguity is None:
            ambiguity = Wasserstein(2 if slope is None else 1, radius=_DEFAULT_RADIUS)
        check_ambiguity(ambiguity)
        ambiguity = ambiguity if self.radius is None else with_radius(ambiguity, self.radius)
        return match_columns(ambiguity, raw_x).for_linear_model(slope)

    def _solve(
        self, raw_x: Any, x: np.ndarray, y: tuple[Any, ...], outputs: int, weights: Any, groups: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """The coefficients [outputs, features] and the intercepts."""
        if self.loss not in self._losses:
            raise ValueError(f"loss must be one of {list(self._losses)}, got {self.loss!r}.")
        data = clean_data(x, y, groups, weights)
        data = data.take(np.arange(data.size), _padded_size(data.size))
        start: dict[str, np.ndarray] = {"coefficients": np.zeros((x.shape[1], outputs))}
        start |= {"intercept": np.zeros(outputs)} if self.fit_intercept else {}
        seed = check_random_state(self.random_state).randint(2**31)
        with warnings.catch_warnings(), arithmetic(np.float64):
            warnings.filterwarnings("ignore", "solve did not converge")
            self.solution_ = solution = solve(
                _LinearLoss(self._losses[self.loss]),
                start,
                jax.random.key(seed),
                data.x,
                data.y,
                ambiguity=self._choose_set(raw_x),
                groups=data.groups,
                weights=data.weights,
                linear=_coefficients,
                audit=False,
                progress=False,
            )
        if not np.isfinite(risk := float(solution.value)):
            raise ValueError(f"The fit failed: {solution.message}.")
        if not solution.converged:
            warnings.warn(f"{solution.message}.", ConvergenceWarning, stacklevel=3)
        self.risk_ = risk
        intercept = solution.params.get("intercept", np.zeros(outputs))
        return np.array(solution.params["coefficients"]).T, np.array(intercept)

    def _scores(self, x: ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        return validate_data(self, x, reset=False) @ self.coef_.T + self.intercept_


class RobustClassifier(ClassifierMixin, _RobustLinearModel):
    """A linear classifier that minimises sup over Q in an ambiguity set of E_Q loss.

    Args:
        loss: "logistic" or "hinge". With three classes or more, they are the softmax
            cross-entropy and Crammer and Singer's hinge.
        ambiguity: any set; by default `Wasserstein(1, radius=0.01)`, which suits standardised
            features. Labels never move.
        radius: replaces the set's own, so that a grid can search over plain numbers.
        fit_intercept: whether to fit one. No set penalises it.
        random_state: seeds the sets that draw samples.

    Attributes:
        coef_: [1, features] for two classes, or else [classes, features].
        intercept_: one for each row of `coef_`.
        classes_: the labels, sorted.
        risk_: the robust value of the fit.
        solution_: all that `solve` returned.

    Examples:
        >>> import dro_optax as dro
        >>> from dro_optax.sklearn import RobustClassifier
        >>> model = RobustClassifier(ambiguity=dro.CVaR(tail=0.9))
        >>> model = model.fit([[0], [1], [2], [3], [4], [5]], list("aababb"))
        >>> print(model.predict([[0], [5]]))
        ['a' 'b']
    """

    _losses: ClassVar = {"logistic": _logistic, "hinge": _hinge}

    def __init__(
        self,
        loss: str = "logistic",
        *,
        ambiguity: AmbiguitySet | None = None,
        radius: float | None = None,
        fit_intercept: bool = True,
        random_state: Any = 0,
    ) -> None:
        self.loss, self.ambiguity, self.radius = loss, ambiguity, radius
        self.fit_intercept, self.random_state = fit_intercept, random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fits the model. `groups` holds each row's group, for `Groups`."""
        x, y = validate_data(self, X, y, dtype=np.float64)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        weights = clean_data(x, None, None, sample_weight).weights
        if len(np.unique(labels[weights > 0])) < 2:
            raise ValueError("Only one class has any weight, and a classifier needs two.")
        outputs = 1 if len(self.classes_) == 2 else len(self.classes_)
        self.coef_, self.intercept_ = self._solve(X, x, (labels,), outputs, sample_weight, groups)
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """Each class's score or, for two classes, that of the second."""
        scores = self._scores(X)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def _class_scores(self, x: Any) -> np.ndarray:
        scores = self._scores(x)
        return np.c_[np.zeros(len(scores)), scores] if scores.shape[1] == 1 else scores

    def predict(self, X: Any) -> np.ndarray:
        """The class with the highest score."""
        scores = self._class_scores(X)
        return self.classes_[scores.argmax(1)]

    @available_if(lambda self: self.loss == "logistic")
    def predict_proba(self, X: Any) -> np.ndarray:
        """The softmax of the scores. Robustness pulls it towards even odds."""
        return special.softmax(self._class_scores(X), 1)


class RobustRegressor(RegressorMixin, _RobustLinearModel):
    """A linear regression that minimises sup over Q in an ambiguity set of E_Q loss.

    Args:
        loss: "squared", "absolute", "huber" or "quantile".
        ambiguity: any set; by default `Wasserstein(p, radius=0.01)`, with p = 2 for the squared
            loss and 1 for the others, which suits standardised features. Targets never move.
        radius: replaces the set's own, so that a grid can search over plain numbers.
        quantile: the level of the quantile loss.
        delta: the size of error at which the Huber loss turns from quadratic to linear.
        fit_intercept: whether to fit one. No set penalises it.
        random_state: seeds the sets that draw samples.

    Attributes:
        coef_: [features].
        intercept_: a number.
        risk_: the robust value of the fit.
        solution_: all that `solve` returned.

    Examples:
        >>> import dro_optax as dro
        >>> from dro_optax.sklearn import RobustRegressor
        >>> model = RobustRegressor("absolute", ambiguity=dro.CVaR(tail=0.25))
        >>> model = model.fit([[2000], [2001], [2002], [2003]], [0, 1, 2, 6])
        >>> print(f"{model.coef_[0]:.3f} {model.risk_:.3f}")
        2.000 1.000
    """

    _losses: ClassVar = {
        "squared": _squared,
        "absolute": _absolute,
        "huber": _huber,
        "quantile": _quantile,
    }

    def __init__(
        self,
        loss: str = "squared",
        *,
        ambiguity: AmbiguitySet | None = None,
        radius: float | None = None,
        quantile: float = 0.5,
        delta: float = 1.0,
        fit_intercept: bool = True,
        random_state: Any = 0,
    ) -> None:
        self.loss, self.ambiguity, self.radius = loss, ambiguity, radius
        self.quantile, self.delta = quantile, delta
        self.fit_intercept, self.random_state = fit_intercept, random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fits the model. `groups` holds each row's group, for `Groups`."""
        x, y = validate_data(self, X, y, dtype=np.float64, y_numeric=True)
        check_scalar("quantile", self.quantile, above=0, below=1)
        check_scalar("delta", self.delta, above=0, below=np.inf)
        # The loss's own number travels with the targets, so that a new one compiles nothing.
        number = np.full(len(y), self.quantile if self.loss == "quantile" else self.delta, float)
        labels = y.astype(np.float64), number
        (self.coef_,), (self.intercept_,) = self._solve(X, x, labels, 1, sample_weight, groups)
        return self

    def _greatest_slope(self) -> float | None:
        slopes = {"absolute": 1.0, "huber": self.delta}
        slopes["quantile"] = max(self.quantile, 1 - self.quantile)
        return None if self.loss == "squared" else float(slopes[self.loss])

    def predict(self, X: Any) -> np.ndarray:
        """The fitted linear function."""
        return self._scores(X)
