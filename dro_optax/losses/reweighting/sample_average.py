"""The set that holds only the data."""

import dataclasses

from jax import Array

from dro_optax.losses.ambiguity import AmbiguitySet, RiskInfo, no_multiplier
from dro_optax.losses.batch.batch import BatchLoss


@dataclasses.dataclass(frozen=True)
class SampleAverage(AmbiguitySet):
    """No ambiguity: the mean loss on the data."""

    def evaluate(self, loss: BatchLoss, key: Array) -> tuple[Array, RiskInfo]:
        losses = loss.at_data()
        return loss.mean(losses), RiskInfo(no_multiplier(losses), losses, loss.weights)
