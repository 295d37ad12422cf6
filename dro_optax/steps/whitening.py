"""Whitening: a step that distrusts each direction by the gradient's second moment along it."""

from dataclasses import dataclass
from numbers import Integral

import jax

from dro_optax._common.checks import check_scalar


@jax.tree_util.register_static
@dataclass(frozen=True)
class Kronecker:
    """Models the second moment of a matrix's gradient G by running means L of G·Gᵀ and R of Gᵀ·G.

    With A = L^(−¼) and B = R^(−¼), the direction for the momentum N is A·polar(A·N·B)·B, rescaled
    to the Frobenius norm of N's own polar factor. So the learning rate keeps its units.

    Under the default norm, one quintic stands in for `polar`, which trains as well and costs far
    less. Any other norm, such as `Nuclear(tolerance=0.0)`, is used as it is. Leaves that are not
    matrices are not whitened, and derivatives treat A and B as constants.

    Args:
        every: How many steps each root is kept for. The roots take turns to be refreshed, and L
            and R take in a gradient four times as often.
        block_size: L and R are block diagonal, in blocks no wider than this.
        decay: Of L and R, per step.
        damping: Added to the eigenvalues of L and R, as a share of their mean. More of it whitens
            less.
        long_input_damping: The least damping of the input side, where that is the longer side.
            Inputs such as pixels have many faint directions, in which a full step only fits noise.
        block_ratio: Nor is a block wider than so many times the matrix's shorter side. Wider blocks
            save more steps, and take more memory and time.

    Examples:
        >>> import jax.numpy as jnp
        >>> from dro_optax import scale_by_running_norm
        >>> tx = scale_by_running_norm(whitening=Kronecker())
        >>> gradient = jnp.diag(jnp.array([300.0, 100.0]))
        >>> update, _ = tx.update(gradient, tx.init(gradient))
        >>> round(float(jnp.sum(update**2)), 2)  # As for the polar factor.
        2.0
    """

    every: int = 20
    block_size: int = 1024
    decay: float = 0.98
    damping: float = 0.002
    long_input_damping: float = 0.1
    block_ratio: int = 1

    def __post_init__(self) -> None:
        for name in ("every", "block_size", "block_ratio"):
            if not isinstance(value := getattr(self, name), Integral):
                raise TypeError(f"{name} must be an integer, got {value!r}.")
            check_scalar(name, int(value), at_least=1)
            object.__setattr__(self, name, int(value))
        check_scalar("decay", self.decay, at_least=0, below=1)
        check_scalar("damping", self.damping, at_least=1e-6, at_most=1e6)
        check_scalar("long_input_damping", self.long_input_damping, at_least=0, at_most=1e6)
        for name in ("decay", "damping", "long_input_damping"):
            if isinstance(value := getattr(self, name), jax.core.Tracer):
                raise TypeError(f"The {name} of Kronecker must be static under jit.")
            object.__setattr__(self, name, float(value))
