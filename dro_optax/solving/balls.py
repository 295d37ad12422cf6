"""The ambiguity sets that `solve` takes in place of a kernel, to fit the baselines."""

import dataclasses

from jax.typing import ArrayLike

from dro_optax._common.arrays import PyTree
from dro_optax._common.checks import check_number
from dro_optax.losses.kernels.kernel import Kernel
from dro_optax.losses.pytree_dataclass import PytreeDataclass


@dataclasses.dataclass(frozen=True)
class SampleAverage(PytreeDataclass):
    """No ambiguity: the mean loss on the data."""


@dataclasses.dataclass(frozen=True)
class KL(PytreeDataclass):
    """Reweightings of the rows within `radius` nats, as in `kl_loss`."""


@dataclasses.dataclass(frozen=True)
class Wasserstein(PytreeDataclass):
    """Distributions within p-Wasserstein distance `radius`, as in `wasserstein_risk`.

    Args:
        p: the order, from 1 to 2.
        lower: the lower corner of a box that rows stay in, given as for `Gaussian`.
        upper: its upper corner.
    """

    p: ArrayLike = 2.0
    _: dataclasses.KW_ONLY
    lower: PyTree = None
    upper: PyTree = None

    def __post_init__(self) -> None:
        check_number("p", self.p, at_least=1, at_most=2)


Ball = Kernel | SampleAverage | KL | Wasserstein
