"""The whole `drosd` update beside Optax's and PyTorch's Muon, on whatever device JAX has.

Every optimizer gets the same gradients, whose singular values fall as 1/i.
"""

import argparse
import functools
import importlib.util
from contextlib import nullcontext
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax

import dro_optax as dro
from benchmarks.timing import compiled_call, describe_machine, median_seconds, print_table

RATE = 0.02


def transformer(width, layers, hidden=None):
    hidden = hidden or 4 * width
    return ([(width, width)] * 4 + [(width, hidden), (hidden, width)]) * layers


def resnet18(base=32):
    shapes = [(3, 3, 3, base)] + [(3, 3, base, base)] * 4
    for size in (base, 2 * base, 4 * base):
        shapes += [(1, 1, size, 2 * size), (3, 3, size, 2 * size)]
        shapes += [(3, 3, 2 * size, 2 * size)] * 3
    return shapes


MODELS = {
    "width 128 × 4": transformer(128, 4),
    "width 256 × 4": transformer(256, 4),
    "width 768 × 2": transformer(768, 2),
    "ResNet-18, half width": resnet18(),
}
ODD_MODELS = {
    "200 × 712, 8 times": [(200, 712)] * 8,
    "840 × 2250, twice": [(840, 2250)] * 2,
    "50257 × 768": [(50257, 768)],
    "3 × 3 × 64 × 128, 8 times": [(3, 3, 64, 128)] * 8,
}


@functools.cache
def gradient(shape):
    """A gradient, with the exact polar factor of its matrix."""
    rng = np.random.default_rng(0)
    sides = (int(np.prod(shape[:-1])), shape[-1])
    u, v = (np.linalg.qr(rng.standard_normal((side, min(sides)), np.float32))[0] for side in sides)
    return (u / np.arange(1, min(sides) + 1, dtype=np.float32) @ v.T).reshape(shape), u @ v.T


def muon(learning_rate, **options):
    """Optax's Muon, told that a convolution is a matrix: by default it gives those to Adam."""

    def axes(x):
        return optax.contrib.MuonDimensionNumbers(tuple(range(x.ndim - 1)), x.ndim - 1)

    numbers = functools.partial(jax.tree.map, axes)
    return optax.contrib.muon(learning_rate, muon_weight_dimension_numbers=numbers, **options)


def compile_update(tx, params, state):
    """`compiled_call` of the update, with nothing traced or compiled beforehand."""
    jax.clear_caches()
    return compiled_call(tx.update, params, state, params)


def jax_contender(tx, shapes):
    """A step to time, its first updates, and the compile time."""
    grads = [{"kernel": jnp.array(gradient(shape)[0])} for shape in shapes]
    step, compile_time, _ = compile_update(tx, grads, tx.init(grads))
    return step, jax.tree.leaves(step()[0]), f"{compile_time:.1f}"


def torch_contender(shapes, float32=False):
    import torch

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    params = []
    for shape in shapes:
        grad = torch.tensor(gradient(shape)[0].reshape(-1, shape[-1]).T.copy(), device=device)
        params.append(torch.zeros_like(grad, requires_grad=True))
        params[-1].grad = grad
    optimizer = torch.optim.Muon(params, RATE, weight_decay=0.0)

    def step():
        # The optimizer has no option for its precision.
        with (
            mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone)
            if float32
            else nullcontext()
        ):
            optimizer.step()
        if device == "cuda":
            torch.cuda.synchronize()

    step()
    return step, [param.detach().cpu().numpy().T.copy() for param in params], "-"


def torch_variants(shapes):
    """PyTorch's Muon works in bfloat16, which many CPUs emulate at a hundredth of the speed.

    There it runs as it is on the smallest models only, and in float32, a harder peer, on all.
    """
    if importlib.util.find_spec("torch") is None:
        return []
    import torch

    if jax.default_backend() != "cpu":
        return ["torch"] * (jax.default_backend() == "gpu" and torch.cuda.is_available())
    squares = {
        dtype: torch.ones(256, 256, dtype=dtype) for dtype in (torch.bfloat16, torch.float32)
    }
    times = median_seconds({key: functools.partial(torch.mm, x, x) for key, x in squares.items()})
    is_emulated = times[torch.bfloat16] > 3 * times[torch.float32]
    is_small = sum(map(np.prod, shapes)) < 1e6
    return ["torch"] * int(is_small or not is_emulated) + ["torch, float32"]


def accuracy(shapes, updates):
    """The mean relative distance to UVᵀ, and the range of ⟨G, step⟩ over the nuclear norm."""
    distances, norms = [], []
    for shape, update in dict(zip(shapes, updates, strict=True)).items():
        grad, exact = gradient(shape)
        factor = np.reshape(update, exact.shape) / -RATE
        factor = factor / np.sqrt(max(1, exact.shape[1] / exact.shape[0]))
        distances.append(np.linalg.norm(factor - exact) / np.linalg.norm(exact))
        norms.append(np.vdot(grad, factor) / np.vdot(grad, exact))
    return f"{np.mean(distances):.3f}", f"{min(norms):.2f} to {max(norms):.2f}"


def speed_rows(models, peers, rounds):
    builders = {
        "optax": functools.partial(jax_contender, muon(RATE)),
        "torch": torch_contender,
        "torch, float32": functools.partial(torch_contender, float32=True),
        "drosd": functools.partial(jax_contender, dro.drosd(RATE)),
        "tolerance=0.2": functools.partial(jax_contender, dro.drosd(RATE, norm=dro.Nuclear(0.2))),
    }
    for model, shapes in models.items():
        names = peers(shapes)
        contenders = {name: builders[name](shapes) for name in names}
        times = median_seconds({name: c[0] for name, c in contenders.items()}, rounds=rounds)
        for name, (_, updates, compile_time) in contenders.items():
            speed = f"{times[name] * 1e3:.1f}", f"{times[names[0]] / times[name]:.2f}"
            yield model, name, *speed, *accuracy(shapes, updates), compile_time


def noise_rows(models, rounds):
    """The estimator's cost over its period: one step that calibrates and 31 that do not."""
    for model, shapes in models.items():
        plain = jax_contender(dro.drosd(RATE), shapes)[0]
        usual = jax_contender(dro.drosd(RATE, radius=dro.GradientNoise()), shapes)[0]
        grads = usual.args[0]
        second = functools.partial(usual.func, grads, usual()[1], grads)
        times = median_seconds({"plain": plain, "usual": usual, "second": second}, rounds=rounds)
        mean = (31 * times["usual"] + times["second"]) / 32
        yield model, f"{times['plain'] * 1e3:.1f}", f"{mean / times['plain'] - 1:.1%}"


def whitening_rows(models, rounds):
    """The mean over a whole period of refreshes, after the first steps, which refresh all."""
    whitening = dro.Kronecker()
    for model, shapes in models.items():
        peer = jax_contender(muon(RATE), shapes)[0]
        first, _, compile_time = jax_contender(dro.drosd(RATE, whitening=whitening), shapes)

        def period(state, update=first.func, grads=first.args[0]):
            for _ in range(whitening.every):
                state = update(grads, state, grads)[1]
            return state

        settled = functools.partial(period, period(first.args[1]))
        times = median_seconds({"peer": peer, "period": settled}, rounds=rounds)
        mean = times["period"] / whitening.every
        cells = f"{times['peer'] * 1e3:.0f}", f"{mean * 1e3:.0f}", f"{times['peer'] / mean:.2f}"
        yield model, *cells, compile_time


def depth_rows():
    models = {f"width 768 × {layers}": transformer(768, layers) for layers in (2, 12, 48)}
    for model, shapes in (models | {"64 × 64, 1,000 times": [(64, 64)] * 1000}).items():
        params = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
        for name, tx in (("optax", muon(RATE)), ("drosd", dro.drosd(RATE))):
            state = jax.eval_shape(tx.init, params)
            _, compile_time, workspace = compile_update(tx, params, state)
            share = optax.tree.size(state) / optax.tree.size(params)
            yield model, name, f"{compile_time:.1f}", f"{workspace:.0f}", f"{share:.5f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["speed", "odd", "noise", "whitening", "depth"])
    parser.add_argument(
        "--widths", type=int, nargs="+", help="transformers of these widths instead"
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--layers", type=int, default=2, help="with --widths")
    args = parser.parse_args()
    chosen = {f"width {w} × {args.layers}": transformer(w, args.layers) for w in args.widths or ()}
    models = chosen or MODELS

    print(describe_machine(), f"optax {optax.__version__}", sep=", ")
    names = ["optax", "drosd", "tolerance=0.2"]
    header = ["model", "optimizer", "ms", "speed-up", "distance", "norm", "compile s"]
    if args.part in (None, "speed"):
        print_table(header, speed_rows(models, lambda x: names + torch_variants(x), args.rounds))
    if args.part == "odd":
        print_table(header, speed_rows(ODD_MODELS, lambda _: names[:2], args.rounds))
    if args.part == "noise":
        print_table(["model", "ms", "added by GradientNoise"], noise_rows(models, args.rounds))
    if args.part == "whitening":
        header = ["model", "Optax, ms", "whitened, ms", "speed-up", "compile s"]
        print_table(header, whitening_rows(models, args.rounds))
    if args.part in (None, "depth"):
        header = ["model", "optimizer", "compile s", "workspace MB", "state/params"]
        print_table(header, depth_rows())


if __name__ == "__main__":
    main()
