"""`skwdro` and `dro`, set up to compute the same Sinkhorn dual as this library.

They need `pip install skwdro==1.1.1 dro==0.4.3`. Neither solves for λ inside its loss, so they
are handed one.
"""

from collections.abc import Callable

import numpy as np
import torch
from dro.neural_model.sinkhorn_nn import SinkhornNNDRO
from skwdro.torch import robustify

Objective = Callable[..., torch.Tensor]


def as_tensor(array) -> torch.Tensor:
    array = np.array(array)
    return torch.tensor(array, dtype=torch.float32 if array.dtype.kind == "f" else torch.int64)


def dro_dual(model, loss, x, y, *, epsilon, multiplier, num_samples) -> Objective:
    """mean λε·log mean exp(loss/λε), by `dro`'s plain sampling."""
    peer = SinkhornNNDRO(
        x.shape[1],
        2,
        reg_param=epsilon,
        lambda_param=multiplier,
        k_sample_max=int(np.log2(num_samples)),
    )
    peer.model, peer._compute_per_sample_loss = model, loss
    x, y = as_tensor(x), as_tensor(y)
    return lambda rows=slice(None): peer._sg_criterion(x[rows], y[rows])


class _Column(torch.nn.Module):
    """skwdro wants floating labels as a column, and a module for a loss."""

    def __init__(self, loss, label_dtype):
        super().__init__()
        self.loss, self.label_dtype = loss, label_dtype

    def forward(self, outputs, labels):
        outputs = outputs.reshape(-1, outputs.shape[-1])
        return self.loss(outputs, labels.reshape(-1).to(self.label_dtype))


def skwdro_dual(
    model, loss, x, y, *, epsilon, multiplier, num_samples, share, is_fixed=False, batch_size=None
) -> Objective:
    """The same by `skwdro`, with its importance sampling unless `share` is zero.

    It computes T·log E exp((loss − μ‖z − x‖²)/T) over N(x, σ²I). Up to a known constant, that is
    our dual wherever 1/σ² + 2μ/T = 1/ε. `share` is the part of 1/ε that the cost term carries.
    With `is_fixed` it draws its samples once, as its L-BFGS solver does. With a `batch_size`, call
    the result with that many rows.
    """
    x, y = as_tensor(x), as_tensor(y)
    labels = y.float()[:, None]
    temperature = multiplier * epsilon
    peer = robustify(
        _Column(loss, y.dtype),
        model,
        torch.tensor(1e-12),
        x[:batch_size],
        labels[:batch_size],
        post_sample=not is_fixed,
        cost_spec="t-NC-2-2",
        n_samples=num_samples,
        epsilon=temperature,
        sigma=(epsilon / (1 - share)) ** 0.5,
        imp_samp=share > 0,
    )
    peer._lam.data.fill_(share * multiplier / 2)
    constant = -temperature * x.shape[1] / 2 * np.log(1 - share)
    samples = peer.generate_zetas() if is_fixed else ()

    def objective(rows=None):
        if rows is None:
            return peer(x, labels, *samples) + constant
        return peer(x[rows], labels[rows], reset_sampler=True) + constant

    return objective


def with_gradient(model, objective: Objective) -> Callable[[], float]:
    def run() -> float:
        model.zero_grad()
        value = objective()
        value.backward()
        return value.item()

    return run
