"""Checks the arguments that `solve`, `cross_validate` and `calibrate` share."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from dro_optax._common.arrays import PyTree
from dro_optax._common.checks import check_number
from dro_optax.losses.ambiguity import AmbiguitySet, check_ambiguity
from dro_optax.losses.batch.batch import count_rows
from dro_optax.losses.batch.features import is_series
from dro_optax.losses.batch.inputs import is_table, join_lists
from dro_optax.losses.kernels.kernel import Kernel
from dro_optax.losses.sinkhorn.estimators.estimator import Estimator
from dro_optax.losses.sinkhorn.risk import Sinkhorn


class Data(NamedTuple):
    x: PyTree
    y: PyTree
    groups: Any
    weights: Any

    @property
    def size(self) -> int:
        return len(self.weights)

    def take(self, rows: np.ndarray, size: int = 0) -> "Data":
        """These rows, padded to `size` with rows of no weight, so that shapes can be shared."""
        padded = np.resize(rows, max(size, len(rows)))
        taken = jax.tree.map(lambda leaf: leaf[padded], self)
        return taken._replace(weights=taken.weights * (np.arange(len(padded)) < len(rows)))

    def sample(self, most: int) -> "Data":
        """All rows if there are at most so many, or else so many drawn by their weights."""
        if self.size <= most:
            return self
        rows = draw_by_weight(np.random.default_rng(0), self.weights, most)
        return self.take(rows)._replace(weights=np.ones(most))


def draw_by_weight(random: np.random.Generator, weights: np.ndarray, count: int) -> np.ndarray:
    """Shuffled rows, each as often as its share of `count`, rounded up or down at random."""
    order = random.permutation(len(weights))
    ends = np.cumsum(weights[order], dtype=np.float64)
    marks = (np.arange(count) + random.random()) / count * ends[-1]
    return random.permutation(order[np.searchsorted(ends, marks)])


def host_random(key: jax.Array) -> np.random.Generator:
    return np.random.default_rng(np.asarray(jax.random.key_data(key)).ravel())


def row_sharding(x: PyTree) -> jax.NamedSharding | None:
    """How the rows of x are split over a mesh, if they are."""
    for leaf in jax.tree.leaves(x):
        sharding = getattr(leaf, "sharding", None)
        if isinstance(sharding, jax.NamedSharding) and len(sharding.spec) and sharding.spec[0]:
            return jax.NamedSharding(sharding.mesh, jax.sharding.PartitionSpec(sharding.spec[0]))
    return None


def _to_host(tree: PyTree) -> PyTree:
    return jax.tree.map(np.asarray, join_lists(tree))


def _check_finite(name: str, tree: PyTree, columns: Any = None) -> None:
    for path, leaf in jax.tree.leaves_with_path(tree):
        if not np.isfinite(leaf).all():
            index = np.argwhere(~np.isfinite(np.atleast_1d(leaf)))[0].tolist()
            column = "" if columns is None else f", in column {list(columns)[index[-1]]!r}"
            where = name + jax.tree_util.keystr(path)
            raise ValueError(f"{where} has NaN or infinity at {index}{column}.")


def _group_ids(groups: Any) -> np.ndarray | None:
    """Names of groups become their places in sorted order."""
    if groups is None:
        return None
    labels = np.asarray(groups)
    return np.unique(labels, return_inverse=True)[1] if labels.dtype.kind in "OSUM" else labels


def clean_data(x: PyTree, y: PyTree, groups: Any, weights: ArrayLike | None) -> Data:
    data = Data(_to_host(x), _to_host(y), _group_ids(groups), _to_host(weights))
    size = count_rows(**{name: part for name, part in data._asdict().items() if part is not None})
    weights = np.ones(size) if weights is None else data.weights.astype(np.float64)
    if weights.shape != (size,):
        raise ValueError(f"weights must have shape {(size,)}, got {weights.shape}.")
    check_number("weights", weights, at_least=0, below=np.inf)
    if not weights.any():
        raise ValueError("The sum of the weights is zero, so no row counts.")
    _check_finite("x", data.x, getattr(x, "columns", None))
    _check_finite("y", data.y, getattr(y, "columns", None))
    # Whole numbers such as timestamps must not pass through JAX's 32-bit integers.
    x = jax.tree.map(lambda a: a.astype(np.float64) if a.dtype.kind in "biu" else a, data.x)
    return data._replace(x=x, weights=weights)


def labels_of(value: Any) -> list[Any]:
    """The labels of a Series. The default index of pandas names nothing."""
    labels = list(value.index) if is_series(value) else []
    return [] if labels == list(range(len(labels))) else labels


def column_labels(params: PyTree, x: PyTree) -> list[Any]:
    """The names by which bounds are matched: those of the parameters, or else of x's columns."""
    columns = list(getattr(x, "columns", ()))
    for labels in filter(None, map(labels_of, jax.tree.leaves(params))):
        if labels != columns and set(labels) == set(columns):
            raise ValueError(
                "params has the columns of x in another order, and loss_fn would get both without "
                "their labels. Pass the Series as series[x.columns]."
            )
    return labels_of(params) or columns


def clean_params(params: PyTree) -> PyTree:
    """A list of numbers is one array, as in NumPy, but a tuple holds separate parameters."""

    def to_float(node: Any) -> np.ndarray:
        leaf = _to_host(node)
        if jnp.issubdtype(leaf.dtype, jnp.complexfloating):
            raise TypeError("params must be real; pass real and imaginary parts separately.")
        is_wide = jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.itemsize >= 4
        return leaf if is_wide else leaf.astype(np.float64)

    params = jax.tree.map(to_float, params, is_leaf=lambda n: type(n) is list and is_table(n))
    if not sum(leaf.size for leaf in jax.tree.leaves(params)):
        raise ValueError("params holds no numbers.")
    _check_finite("params", params)
    return params


def around_kernel(
    kernel: Kernel, radius: Any, multiplier: Any, estimator: Estimator | None, spelling: str
) -> Sinkhorn:
    """The set that `kernel=` stands for. `spelling` shows where any other set belongs."""
    if not isinstance(kernel, Kernel):
        name = type(kernel).__name__ if dataclasses.is_dataclass(kernel) else "KL"
        size = "" if name == "SampleAverage" else "radius=0.1"
        raise TypeError(
            f"A kernel must be such as dro.Gaussian(0.1), got {kernel!r}. Any other set holds its "
            f"own radius: write {spelling.format(f'dro.{name}({size})')}."
        )
    return Sinkhorn(kernel, radius=radius, multiplier=multiplier, estimator=estimator)


def refuse_beside(name: str, **options: Any) -> None:
    if given := [option for option, value in options.items() if value is not None]:
        raise TypeError(
            f"{' and '.join(given)} cannot go with {name}, since a set holds its own: for "
            "example dro.KL(radius=0.1) or dro.Sinkhorn(kernel, radius=0.1, estimator=...)."
        )


def choose_set(
    ambiguity: AmbiguitySet | None,
    kernel: Kernel | None,
    radius: ArrayLike | None,
    multiplier: ArrayLike | None,
    estimator: Estimator | None,
) -> AmbiguitySet:
    if ambiguity is None and kernel is None:
        raise TypeError("Give an ambiguity set, such as ambiguity=dro.KL(radius=0.1), or a kernel.")
    if ambiguity is None:
        assert kernel is not None
        return around_kernel(kernel, radius, multiplier, estimator, "solve(..., ambiguity={})")
    check_ambiguity(ambiguity)
    refuse_beside(
        "ambiguity", kernel=kernel, radius=radius, multiplier=multiplier, estimator=estimator
    )
    return ambiguity


def with_radius(ambiguity: AmbiguitySet, radius: float) -> AmbiguitySet:
    if not hasattr(ambiguity, "radius"):
        raise TypeError(f"{type(ambiguity).__name__} has no radius to vary.")
    return dataclasses.replace(ambiguity, radius=float(radius))  # type: ignore[type-var]
