"""The cheapest estimator: a worst case that only shifts each row's kernel."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from dro_optax._common.arrays import length_and_direction
from dro_optax.losses.batch.inputs import check_count
from dro_optax.losses.batch.rows import Rows
from dro_optax.losses.dual import Dual, WeightedSamples, gaussian_temperature
from dro_optax.losses.search.noise import Draws, expand
from dro_optax.losses.search.perturbed_loss import PerturbedLoss
from dro_optax.losses.sinkhorn.estimators.estimator import Estimator, Sampled

_LONGEST_SHIFT = 1e6  # standard deviations, at a multiplier of zero


@dataclasses.dataclass(frozen=True)
class MeanShift(Estimator):
    """A lower bound that is cheap enough to train large models on.

    In the kernel's normal noise, row i's worst case is restricted to N(μᵢ, I), which costs ½‖μᵢ‖²
    nats. The shifts follow the input gradients, and the loss is taken at one draw around each.
    That is unbiased for a linear loss under a Gaussian kernel, and too low for others.

    Args:
        steps: input gradients per row, from 1 to 64. Each costs about one plain training step.

    Examples:
        >>> import jax, jax.numpy as jnp, dro_optax as dro
        >>> ball = dict(kernel=dro.Gaussian(1e-6), radius=2.0, estimator=dro.MeanShift())
        >>> print(f"{dro.sinkhorn_risk(lambda z: z, jax.random.key(0), jnp.ones(8), **ball):.2f}")
        3.00
    """

    steps: int = 2
    num_samples: int = dataclasses.field(default=1, init=False, repr=False)

    is_adaptive = True

    def __post_init__(self) -> None:
        check_count("steps", self.steps, 1, 64)

    def sample(self, perturbed: PerturbedLoss, key: Array, dual: Dual) -> Sampled:
        batch = perturbed.batch
        noise, _ = perturbed.draw(key, self.steps + 1)
        if not perturbed.has_gradient:
            raise ValueError(
                "MeanShift follows the gradient of loss_fn in x, and this loss has none. Use the "
                "default estimator or dro.Annealed(), which need none."
            )
        shifts = jnp.zeros_like(batch.rows.weights, shape=(batch.size, batch.width))
        fixed_rows, fixed_dual = stop_gradient((batch.rows, dual))

        def around(shifts: Array, column: int) -> Draws:
            return Draws(expand(noise.columns(column, 1), shifts) + shifts[:, None])

        for step in range(self.steps):
            slopes = perturbed.slopes(around(shifts, step), jnp.ones(1, batch.dtype))
            shifts, temperature = _move(shifts, slopes, 2 / (step + 2), fixed_rows, fixed_dual)
        draws, nats = around(shifts, self.steps), jnp.sum(shifts**2, -1, keepdims=True) / 2
        samples = WeightedSamples(perturbed.losses(draws), -nats)
        return Sampled(
            draws, samples, temperature if dual.temperature is None else dual.temperature
        )


@jax.jit
def _move(
    shifts: Array, slopes: Array, share: float, rows: Rows, dual: Dual
) -> tuple[Array, Array]:
    """A Frank-Wolfe step towards slopes/T, the best shifts for a linear loss, and that T."""

    def at_price(vectors: Array, temperature: Array | None) -> tuple[Array, Array]:
        lengths, directions = length_and_direction(vectors)
        if temperature is None:
            temperature = gaussian_temperature(lengths, rows, dual.budget)
        divisor = jnp.maximum(temperature, lengths / _LONGEST_SHIFT)
        return (lengths / jnp.where(divisor > 0, divisor, 1))[:, None] * directions, temperature

    best, temperature = at_price(slopes, dual.temperature)
    shifts += share * (best - shifts)
    # Averaging shortens the shifts, so they are scaled back up to spend a budget in full.
    return (at_price(shifts, None)[0] if dual.temperature is None else shifts), temperature
