"""One loss with its start, limits and options, to be fitted on any rows under any set."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from dro_optax._common.arrays import PyTree
from dro_optax.losses.ambiguity import AmbiguitySet
from dro_optax.losses.batch.batch import LossFn
from dro_optax.losses.batch.inputs import as_floats, as_key, check_count
from dro_optax.losses.pytree_dataclass import match_columns
from dro_optax.solving import minibatch
from dro_optax.solving.constraints import Constraint, as_constraints, trace_constraints
from dro_optax.solving.inputs import (
    Data,
    clean_data,
    clean_params,
    column_labels,
    host_random,
    row_sharding,
)
from dro_optax.solving.numerics.bfgs import NO_PROJECTION, Point
from dro_optax.solving.numerics.constrained import ConstrainedSearch
from dro_optax.solving.numerics.minimize import Search
from dro_optax.solving.numerics.problem import MOST_DENSE, Problem
from dro_optax.solving.objective import Objective, diagnose, make_sensitivity, value_and_gradient
from dro_optax.solving.programs import TreeShape, arithmetic, bind, cast_floats, flatten
from dro_optax.solving.progress import Show
from dro_optax.solving.projection import check_projection, make_projection, trace_projection
from dro_optax.solving.status import Status

_SAMPLES_IN_ALL = 2**14
_COPIES = 8
_STEPS, _STEPS_PER_PARAMETER, _STEPS_FOR_CONSTRAINTS = 1000, 100, 5000
_CHECKING_STEPS = 30
_AUDITED_ROWS = 128  # an audit can take thousands of gradients a row


class Fit(NamedTuple):
    """A finished search, and what it was run on."""

    position: np.ndarray
    history: list[float]
    status: Status
    data: Data
    ambiguity: AmbiguitySet
    multipliers: np.ndarray = np.zeros(0)  # of the constraints' entries
    conflict: np.ndarray = np.zeros(0, bool)
    is_feasible: bool = True
    needs_double: bool = False  # whether rounding the position to float32 would spoil it


class Estimate(NamedTuple):
    """A fit's risk on samples that it has not seen, and its status in that light."""

    value: float
    standard_error: float
    multiplier: float
    status: Status
    is_reliable: bool


class Task:
    """Checks and traces the arguments of `solve` once, for any number of fits."""

    def __init__(
        self,
        loss_fn: LossFn,
        params: PyTree,
        key: Array,
        x: PyTree,
        y: PyTree,
        *,
        groups: ArrayLike | None,
        weights: ArrayLike | None,
        constraints: Sequence[Constraint],
        project: Callable[[PyTree], PyTree] | None,
        linear: Callable[[PyTree], ArrayLike] | None,
        optimizer: optax.GradientTransformation | None,
        batch_size: int,
        steps: int | None,
        chunk_size: int | None,
    ) -> None:
        check_count("batch_size", batch_size, 1, 2**31)
        check_count("steps", 1 if steps is None else steps, 1, 2**31)
        constraints = as_constraints(constraints, column_labels(params, x))
        if constraints and optimizer:
            raise ValueError("constraints need all rows at once: leave out the optimizer.")
        self.key, self.params, self.steps = as_key(key), clean_params(params), steps
        self.data, self._raw_x = clean_data(x, y, groups, weights), x
        self._has_weights = weights is not None
        self.shape, self.start = TreeShape.of(self.params), flatten(self.params)
        kinds = (jax.dtypes.canonicalize_dtype(leaf.dtype) for leaf in jax.tree.leaves(self.params))
        self._returns_single = any(kind == np.float32 for kind in kinds)
        self.training = optimizer and minibatch.Training(optimizer, batch_size, steps)
        self.sharding = None if optimizer else row_sharding(x)

        def trace(dtype: Any) -> None:
            self.dtype, params = dtype, cast_floats(self.params, dtype)
            with arithmetic(dtype):
                objective = Objective(loss_fn, linear, self.shape, chunk_size)
                row = cast_floats(self.data.take(np.zeros(1, int)), dtype)
                self.objective = objective.with_fingerprint(params, row)
                self.constraints = trace_constraints(constraints, params) if constraints else None
                self.project = project and trace_projection(project, params)

        # Large models would be slow in float64, TPUs lack it, and some functions refuse it.
        is_small = len(self.start) <= MOST_DENSE or constraints
        usual = jax.dtypes.canonicalize_dtype(float)
        try:
            trace(np.float64 if is_small and jax.default_backend() != "tpu" else usual)
        except (TypeError, ValueError):
            trace(usual)
        with arithmetic(self.dtype):
            self.projection = NO_PROJECTION
            if self.project:
                self.projection = make_projection(self.project, self.start)

    def prepare(self, ambiguity: AmbiguitySet, rows: int | None = None) -> AmbiguitySet:
        """Checks a set against the data. Few rows get many samples each, against their noise."""
        ambiguity = match_columns(ambiguity, self._raw_x)
        with arithmetic(self.dtype):
            data = cast_floats(self.data, self.dtype)
            ambiguity.check(as_floats(data.x))
            if data.groups is not None:  # a set can name a wrong group only while it is concrete
                risk = functools.partial(self.objective.risk, data=data, ambiguity=ambiguity)
                jax.eval_shape(risk, cast_floats(self.params, self.dtype), self.key)
        if not self.training:
            count = _SAMPLES_IN_ALL // (rows or self.data.size)
            ambiguity = ambiguity.with_samples(min(max(count, 32), 4096))
        return ambiguity

    def fit(self, ambiguity: AmbiguitySet, data: Data, show: Show) -> Fit:
        if self.training:
            return self._fit_on_minibatches(ambiguity, data, show)
        count = len(self.start)
        steps = _STEPS + _STEPS_PER_PARAMETER * count * (count <= MOST_DENSE)
        steps += _STEPS_FOR_CONSTRAINTS if self.constraints else 0
        return self._fit_on_all_rows(ambiguity, data, self.start, self.steps or steps, show)

    def check_projection_near(self, fit: Fit) -> None:
        """Two chained projections may disagree only where the fit has gone."""
        if self.project and fit.status is not Status.DIVERGED:
            with arithmetic(self.dtype):
                check_projection(self.projection.apply, fit.position)

    def _bind_risk(
        self, ambiguity: AmbiguitySet, data: Data
    ) -> Callable[[Array], Callable[..., list[np.ndarray]]]:
        """From a key to the compiled value, λ and gradient. Call it under `arithmetic`."""
        if data is self.data and not self._has_weights:  # weights cost extra passes over x
            data = data._replace(weights=None)
        data = jax.device_put(cast_floats(data, self.dtype), self.sharding)
        whole = self.sharding and jax.NamedSharding(
            self.sharding.mesh, jax.sharding.PartitionSpec()
        )
        ambiguity = jax.device_put(cast_floats(ambiguity, self.dtype), whole)

        def with_key(key: Array) -> Callable[..., list[np.ndarray]]:
            return bind(value_and_gradient, self.objective, key, data, ambiguity, sharding=whole)

        return with_key

    def _fit_on_all_rows(
        self, ambiguity: AmbiguitySet, data: Data, start: np.ndarray, steps: int, show: Show
    ) -> Fit:
        with arithmetic(self.dtype):
            risk = self._bind_risk(ambiguity, data)(self.key)

            def evaluate(position: np.ndarray) -> Point:
                (results,) = risk(position)
                show(results[0])
                return Point(position, results[0], results[2:])

            rounding = float(np.finfo(self.dtype).eps)
            is_single = any(leaf.itemsize < 8 for leaf in jax.tree.leaves(data.x))
            problem = Problem(
                evaluate,
                make_sensitivity(self.objective, *cast_floats((data, ambiguity), self.dtype)),
                self.projection,
                resolution=1e-6 if ambiguity.is_random else max(1e-9, rounding),
                rounding=rounding,
                data_rounding=max(1e-7 if is_single else 1e-12, 10 * rounding),
                is_infinity_everywhere=ambiguity.tests_growth,
            )
            if self.constraints is None:
                fit = Fit(*Search(problem, start, steps).run(), data, ambiguity)
                stays_feasible = True
            else:
                search = ConstrainedSearch(problem, self.constraints.limits(), start, steps)
                fit = Fit(*search.run(), data, ambiguity, search.multipliers, search.conflict)
                if fit.status is Status.INFINITE:
                    return fit
                fit = fit._replace(is_feasible=search.is_feasible(fit.position))
                stays_feasible = search.is_feasible(_as_single(fit.position))
            if fit.status is not Status.CONVERGED or not self._returns_single:
                return fit
            exact, rounded = (evaluate(at).value for at in (fit.position, _as_single(fit.position)))
        is_perfect = abs(exact) <= 1e-12 * abs(fit.history[0])
        is_as_good = is_perfect or rounded <= exact + 1e-4 * abs(exact)
        return fit._replace(needs_double=not (stays_feasible and is_as_good))

    def _fit_on_minibatches(self, ambiguity: AmbiguitySet, data: Data, show: Show) -> Fit:
        assert self.training
        few = data.sample(minibatch.MONITORED_ROWS)
        monitored, other_key = jax.device_put(few), _fresh_keys(self.key, 1)[0]

        def value(params: PyTree, key: Array, data: Data) -> float:
            return float(minibatch.evaluate_risk(self.objective, params, key, data, ambiguity)[0])

        def monitor(params: PyTree) -> float:
            show(result := value(params, self.key, monitored))
            return result

        def is_near_optimal(params: PyTree) -> bool:
            """Whether a few quasi-Newton steps gain under 1%, on all rows and other samples."""
            if not rivals:
                fit = self._fit_on_all_rows(ambiguity, few, flatten(params), _CHECKING_STEPS, show)
                rivals.append(value(self.to_params(fit.position), other_key, data))
            size = max(abs(rivals[0]), 1e-6 * abs(value(start, self.key, monitored)))
            return not value(params, other_key, data) > rivals[0] + 0.01 * size

        with arithmetic(self.dtype):
            position = self.projection.apply(self.start)
        start, rivals = self.to_params(position), list[float]()
        rounds = minibatch.train(
            self.objective, self.project, self.training, start, self.key, data, ambiguity
        )
        check = is_near_optimal if len(self.start) <= MOST_DENSE else None
        params, history, status = minibatch.follow(rounds, start, monitor, check, not self.steps)
        return Fit(flatten(params), history, status, data, ambiguity)

    def to_params(self, position: np.ndarray) -> PyTree:
        """JAX arrays with the structure and the types of the starting point."""

        def like(start: np.ndarray, leaf: np.ndarray) -> Array:
            with np.errstate(over="ignore"):
                return jax.device_put(leaf.astype(jax.dtypes.canonicalize_dtype(start.dtype)))

        return jax.tree.map(like, self.params, self.shape.unflatten(position))

    def estimate(self, fit: Fit, *, is_audited: bool, copies: int = _COPIES) -> Estimate:
        data, ambiguity, status = fit.data, fit.ambiguity, fit.status
        keys = _fresh_keys(self.key, copies) if ambiguity.is_random else [self.key]
        if self.training:
            params, inspected = self.to_params(fit.position), data.sample(minibatch.MONITORED_ROWS)

            def risks(data: Data, keys: list[Array]) -> list[Any]:
                risk = functools.partial(minibatch.evaluate_risk, self.objective, params)
                return [risk(key, data, ambiguity) for key in keys]

            value, error, multiplier = _summarise(risks(inspected, keys))
            if inspected is not data:  # one pass costs about an epoch; fewer rows bound its error
                value, _, multiplier = _summarise(risks(data, keys[:1]))
                error *= len(keys) ** 0.5
        else:
            inspected = data
            with arithmetic(self.dtype):  # the gradient is wasted, but its program is compiled
                risk = self._bind_risk(ambiguity, data)
                results = [risk(key)(fit.position)[0][:2] for key in keys]
            value, error, multiplier = _summarise(results)

        is_finite, is_reliable = self._diagnose(fit, inspected, multiplier, is_audited)
        if status in (Status.INFEASIBLE, Status.FLAT_CONSTRAINT, Status.UNDEFINED):
            value = np.nan
        elif np.isnan(value) or value == -np.inf or status is Status.DIVERGED:
            value, status = np.nan, Status.DIVERGED
        elif value == np.inf or status is Status.INFINITE or not is_finite:
            value, status = np.inf, Status.INFINITE
        return Estimate(value, error, multiplier, status, is_reliable and bool(np.isfinite(value)))

    def _diagnose(
        self, fit: Fit, data: Data, multiplier: float, is_audited: bool
    ) -> tuple[bool, bool]:
        with arithmetic(self.dtype):
            params, data, ambiguity, price = cast_floats(
                (self.shape.unflatten(fit.position), data, fit.ambiguity, multiplier), self.dtype
            )
            audited = cast_floats(data.sample(_AUDITED_ROWS), self.dtype) if is_audited else None
            flags = diagnose(self.objective, params, self.key, data, audited, ambiguity, price)
        return bool(flags[0]), bool(flags[1])


def _as_single(position: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return position.astype(np.float32).astype(np.float64)


def _fresh_keys(key: Array, count: int) -> list[Array]:
    """Made on the host, which needs no compiling."""
    seed, kind = np.asarray(jax.random.key_data(key)), jax.random.key_impl(key)
    seeds = host_random(key).integers(2**32, size=(count, *seed.shape)).astype(seed.dtype)
    return [jax.random.wrap_key_data(each, impl=kind) for each in seeds]


def _summarise(results: list[Any]) -> tuple[float, float, float]:
    """The mean value, its standard error and the median λ, from pairs of a value and λ."""
    values, multipliers = np.array(results, np.float64).T
    is_spread = len(values) > 1 and np.isfinite(values).all()
    error = values.std(ddof=1) / len(values) ** 0.5 if is_spread else 0.0
    return values.mean(), error, np.median(multipliers)
