"""One update and its application, compiled for H100s. Every time here is an estimate."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType

import dro_optax as dro
from benchmarks.roofline import estimate, h100s
from benchmarks.steps.speed import RATE, transformer
from benchmarks.timing import print_table

# Width, MLP width and layers.
MODELS = [(768, 3072, 12), (1000, 2700, 8), (1536, 6144, 6), (2048, 8192, 4), (2560, 6912, 4)]
MODELS += [(4096, 11008, 2), (4096, 16384, 2)]
SEVEN_BILLION = ([(4096, 4096)] * 4 + [(4096, 11008)] * 2 + [(11008, 4096)]) * 32


def bfloat16_muon(rate):
    """What `torch.optim.Muon` computes: five fixed quintics in bfloat16, on each matrix alone."""

    def orthogonalize(momentum, _):
        is_tall = momentum.shape[0] > momentum.shape[1]
        x = momentum.T if is_tall else momentum
        x = jnp.bfloat16(x / jnp.linalg.norm(x))
        for a, b, c in [(3.4445, -4.775, 2.0315)] * 5:
            r = x @ x.T
            x = a * x + (b * r + c * (r @ r)) @ x
        return jnp.float32(x.T if is_tall else x)

    return optax.chain(
        optax.trace(0.95, nesterov=True),
        optax.stateless_with_tree_map(orthogonalize),
        optax.scale_by_learning_rate(rate),
    )


OPTIMIZERS = {
    "Optax's Muon": optax.contrib.muon(RATE),
    "bfloat16 Muon": bfloat16_muon(RATE),
    "drosd": dro.drosd(RATE),
    "tolerance=0.2": dro.drosd(RATE, norm=dro.Nuclear(0.2)),
}


def estimate_step(tx, shapes, sharding=None, **options):
    """The parameters and the state are donated. With a sharding, all of their matrices have it."""

    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    state = jax.eval_shape(tx.init, params)
    if sharding is not None:
        whole = sharding.update(spec=jax.P())
        placement = jax.tree.map(
            lambda x: sharding if x.shape in shapes else whole, (params, state)
        )
        params, state = jax.tree.map(
            lambda x, at: x.update(sharding=at), (params, state), placement
        )
        options["out_shardings"] = placement
    return estimate(step, params, state, params, donate_argnums=(0, 1), **options)


def speed_rows(models, names):
    for width, hidden, layers in models:
        shapes = transformer(width, layers, hidden)
        counts = {name: estimate_step(OPTIMIZERS[name], shapes) for name in names}
        for name, each in counts.items():
            yield (
                f"{width}, {hidden}, {layers}",
                name,
                f"{1e3 * each['seconds']:.1f}",
                *(f"{counts[peer]['seconds'] / each['seconds']:.2f}" for peer in names[:2]),
                f"{each['kernels']:.0f}",
                f"{each['bytes'] / 1e9:.0f}",
                f"{each['workspace'] / 1e9:.2f}",
                f"{each['waits']:.0f}",
                f"{each['compile_seconds']:.1f}",
            )


def whitening_rows(models):
    """Gradients enter the statistics at one step in 5, and a root is refreshed at one in 20."""
    tx = dro.drosd(RATE, whitening=dro.Kronecker())
    for width, hidden, layers in models:
        shapes = transformer(width, layers, hidden)
        peer = estimate_step(OPTIMIZERS["bfloat16 Muon"], shapes)
        ours = estimate_step(
            tx, shapes, rare_share=lambda text: 1 / (5 if "take_in" in text else 20)
        )
        yield (
            f"{width}, {hidden}, {layers}",
            *(f"{1e3 * each['seconds']:.1f}" for each in (peer, ours)),
            f"{peer['seconds'] / ours['seconds']:.2f}",
            f"{ours['workspace'] / 1e9:.2f}",
            f"{ours['waits']:.0f}",
        )


def decay_rows():
    for weight_decay in (0.0, 0.1):
        counts = estimate_step(dro.drosd(RATE, weight_decay=weight_decay), transformer(768, 2))
        yield weight_decay, counts["kernels"], f"{counts['bytes'] / 1e9:.3f}"


def mesh_rows(shapes):
    for count in (8, 64):
        for kind in (AxisType.Explicit, AxisType.Auto):
            mesh = jax.sharding.Mesh(np.array(h100s(count)), ("data",), axis_types=(kind,))
            each = estimate_step(
                OPTIMIZERS["drosd"], shapes, jax.NamedSharding(mesh, jax.P("data"))
            )
            gigabytes = (f"{each[name] / 1e9:.2f}" for name in ("traffic", "workspace"))
            yield count, kind.name, f"{1e3 * each['seconds']:.0f}", *gigabytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "part", nargs="?", default="speed", choices=["speed", "whitening", "decay", "mesh"]
    )
    parser.add_argument("--model", type=int, nargs=3, action="append", help="width, MLP, layers")
    args = parser.parse_args()
    print(f"Compiled by jax {jax.__version__} for an H100. Times are estimates.")
    if args.part == "speed":
        header = ["width, MLP, layers", "optimizer", "ms", "over Optax", "over bfloat16", "kernels"]
        header += ["GB moved", "workspace GB", "waits for host", "compile, CPU s"]
        print_table(header, speed_rows(args.model or MODELS, list(OPTIMIZERS)))
    if args.part == "whitening":
        header = ["width, MLP, layers", "bfloat16 Muon, ms", "whitened, ms", "speed-up"]
        print_table(
            [*header, "workspace GB", "waits for host"], whitening_rows(args.model or MODELS)
        )
    if args.part == "decay":
        print_table(["weight decay", "kernels", "GB moved"], decay_rows())
    if args.part == "mesh":
        header = ["devices", "mesh", "ms of kernels", "GB sent", "workspace GB"]
        print_table(header, mesh_rows(SEVEN_BILLION))


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    main()
