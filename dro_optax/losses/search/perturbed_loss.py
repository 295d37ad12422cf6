"""Each row's loss as a function of standard normal noise, evaluated in bounded memory."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from dro_optax._common.arrays import PyTree
from dro_optax._common.meshes import is_in_shard_map
from dro_optax.losses.batch.batch import Batch, BatchLoss, LossFn
from dro_optax.losses.batch.inputs import check_row_size
from dro_optax.losses.batch.loops import map_rows
from dro_optax.losses.kernels.kernel import Kernel
from dro_optax.losses.kernels.separable import Gaussian
from dro_optax.losses.search import noise
from dro_optax.losses.search.ascent import evaluator, has_gradient
from dro_optax.losses.search.noise import Draws


@jax.jit
def _perturb(kernel: Kernel, batch: Batch, draws: Draws, offset: Array | None) -> PyTree:
    normal = noise.expand(draws, jax.tree.leaves(batch.x)[0])
    if offset is not None:  # stacked, since XLA sums over a short middle axis slowly
        normal += jnp.stack([offset] * draws.per_row, 1)
    return jax.vmap(jax.vmap(kernel.perturb, (None, 0)))(batch.x, batch.unflatten(normal))


@dataclasses.dataclass(frozen=True)
class PerturbedLoss:
    """A loss, the rows it is taken on, and the kernel that moves them."""

    loss_fn: LossFn
    batch: Batch
    kernel: Kernel
    chunk_size: int | None = None

    is_noise_shared = False

    def draw(
        self, key: Array, count: int, extra: int = 0, uniforms: int = 2
    ) -> tuple[Draws, Array]:
        """Noise for extra + count samples of each row, and uniform numbers [rows, uniforms]."""
        rows, width = self.batch.rows, self.batch.width
        check_row_size(count, width)
        return noise.draw(key, rows, count, width, extra, uniforms, self.is_noise_shared)

    def draw_points(self, key: Array, count: int) -> tuple[Array, Array]:
        """Noise as one array [rows, count, width], and uniform numbers [rows, count, 2]."""
        rows = self.batch.rows
        draws, uniforms = noise.draw(key, rows, count, self.batch.width, 0, 2 * count, False)
        return noise.expand(draws, rows.weights), uniforms.reshape(-1, count, 2)

    @functools.cached_property
    def has_gradient(self) -> bool:
        """False for a loss that JAX cannot differentiate, or whose gradient is zero by its form."""
        return has_gradient(lambda points: self.losses(Draws(points)), self.origin())

    def origin(self) -> Array:
        """[rows, 1, width]: the noise that leaves each row where it is."""
        batch = self.batch
        return jnp.zeros_like(batch.rows.weights, shape=(batch.size, 1, batch.width))

    def inputs(self, draws: Draws) -> PyTree:
        """What `loss_fn` receives, with leaves [rows, count, ...]."""
        return self._inputs(self.batch, draws, None)

    def points(self, draws: Draws) -> PyTree:
        """The perturbed rows, [rows, count, ...]."""
        return _perturb(self.kernel, self.batch, draws, None)

    def losses(self, draws: Draws) -> Array:
        """[rows, count]."""
        return self._in_chunks(self._losses, draws)

    def slopes(self, draws: Draws, mix: Array) -> Array:
        """[rows, width]: the gradients with respect to the noise, combined by `mix` [count]."""
        if not self.has_gradient:
            return self.origin()[:, 0]

        def slopes(batch: Batch, draws: Draws) -> Array:
            def total(offset: Array) -> Array:
                return jnp.sum(mix[None] * self._losses(batch, draws, offset))

            # `shard_map` would sum the devices' gradients for an offset that they all share.
            like = self._losses(batch, draws) if is_in_shard_map() else batch.rows.weights
            return jax.grad(total)(jnp.zeros_like(like, shape=(batch.size, batch.width)))

        return jax.lax.stop_gradient(self._in_chunks(slopes, draws))

    def losses_and_slopes(self, points: Array) -> tuple[Array, Array]:
        """At points [rows, count, width] in the noise. Slopes that are not finite become zero."""

        def both(batch: Batch, draws: Draws) -> tuple[Array, Array]:
            assert draws.sets is not None
            evaluate = evaluator(lambda points: self._losses(batch, Draws(points)), draws.sets)
            losses, slopes = evaluate(draws.sets)
            return losses, jnp.where(jnp.isfinite(slopes), slopes, 0)

        return self._in_chunks(both, Draws(points))

    def _inputs(self, batch: Batch, draws: Draws, offset: Array | None) -> PyTree:
        return _perturb(self.kernel, batch, draws, offset)

    def _input_width(self) -> int:
        return self.batch.width

    def _losses(self, batch: Batch, draws: Draws, offset: Array | None = None) -> Array:
        return batch.losses(self.loss_fn, self._inputs(batch, draws, offset))

    def _in_chunks(self, function: Callable[[Batch, Draws], PyTree], draws: Draws) -> PyTree:
        is_shared = draws.sets is not None and len(draws.sets) < self.batch.size

        def on_chunk(chunk: tuple[Batch, Draws, Array]) -> PyTree:
            batch, factors, numbers = chunk
            if not is_shared:
                return function(batch, factors)
            sets = draws.sets if batch is self.batch else noise.sets_of(draws.sets, numbers)
            return function(batch, factors._replace(sets=sets))

        own = draws._replace(sets=None) if is_shared else draws
        rows = self.batch, own, jnp.arange(self.batch.size)
        width = self._input_width()
        return map_rows(
            on_chunk, rows, count=draws.per_row, width=width, chunk_size=self.chunk_size
        )


@dataclasses.dataclass(frozen=True)
class PerturbedLinearLoss(PerturbedLoss):
    """For a loss of x @ matrix. As (x + u) @ B = x @ B + u @ B, shared noise is mapped once."""

    kernel: Gaussian
    matrix: Array = dataclasses.field(kw_only=True)

    is_noise_shared = True

    def _input_width(self) -> int:
        return self.matrix.size // len(self.matrix)

    def _inputs(self, batch: Batch, draws: Draws, offset: Array | None) -> Array:
        return _map_then_perturb(self.kernel, self.matrix, batch, draws, offset)


@jax.jit
def _map_then_perturb(
    kernel: Gaussian, matrix: Array, batch: Batch, draws: Draws, offset: Array | None
) -> Array:
    row = batch.blank_row()

    def mapped(flat: Array) -> Array:
        return jnp.tensordot(flat, matrix, 1)

    x = batch.flat() if offset is None else batch.flat() + kernel.displacement(row, offset)
    outputs = mapped(x)[:, None]
    if draws.sets is not None:
        moves = mapped(kernel.displacement(row, draws.sets))
        if draws.scales is not None:
            scales = jnp.broadcast_to(draws.scales, (batch.size, draws.per_row))
            moves = jnp.einsum("rc,c...->rc...", scales, moves[0])
        outputs += moves
    if draws.direction is not None and draws.steps is not None:
        lines = mapped(kernel.displacement(row, draws.direction))
        outputs += jnp.einsum("rc,r...->rc...", draws.steps, lines)
    return outputs


def make_perturbed_loss(loss: BatchLoss, kernel: Kernel) -> PerturbedLoss:
    kernel.check(loss.x)
    kernel = kernel.prepared()
    if loss.linear is None:
        return PerturbedLoss(loss.loss_fn, loss.batch, kernel, loss.chunk_size)
    if not isinstance(kernel, Gaussian) or kernel.is_truncated:
        raise ValueError("linear needs a Gaussian kernel without a box; leave it out for others.")
    return PerturbedLinearLoss(
        loss.loss_fn, loss.batch, kernel, loss.chunk_size, matrix=jnp.asarray(loss.linear)
    )
