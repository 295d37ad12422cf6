"""The set that holds only the data."""

import dataclasses

from jax import Array

from dro_optax.losses.ambiguity import no_multiplier
from dro_optax.losses.reweighting.base import Reweighted, Reweighting
from dro_optax.losses.reweighting.entries import Entries
from dro_optax.losses.reweighting.state import Step


@dataclasses.dataclass(frozen=True)
class SampleAverage(Reweighting):
    """No ambiguity: the mean loss on the data."""

    def reweight(self, entries: Entries) -> Reweighted:
        mean = entries.mean(entries.losses)
        return Reweighted(mean, entries.weights, no_multiplier(mean))

    def initial_duals(self) -> tuple[()]:
        return ()

    def track(self, duals: tuple[()], entries: Entries, step: Step) -> tuple[Array, tuple[()]]:
        return entries.mean(entries.losses), ()
