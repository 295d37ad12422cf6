"""Every public function of the steps, on small and large inputs, eager and jitted.

The largest model has ten times the parameters of the middle one, in ten times the layers.
"""

import functools

import jax
import jax.numpy as jnp
import optax

import dro_optax as dro
from benchmarks.timing import compiled_call, describe_machine, median_seconds, print_table

ROWS = 4


def make_params(width, layers):
    shapes = {"in": (width, 3 * width), "out": (3 * width, width), "bias": (width,)}
    keys = iter(jax.random.split(jax.random.key(0), 3 * layers))
    return [
        {name: jax.random.normal(next(keys), shape) for name, shape in shapes.items()}
        for _ in range(layers)
    ]


def loss(params):
    return sum(jnp.sum(x**2) for x in jax.tree.leaves(params))


def updating(tx):
    def update(params, state, samples):
        extra = {"sample_grads": samples, "value": loss(params), "value_fn": loss}
        return tx.update(params, state, params, **extra)

    return update, lambda params: (params, tx.init(params), make_samples(params))


def make_samples(params):
    return jax.tree.map(lambda x: jnp.stack([x + jnp.sin(k * x) for k in range(ROWS)]), params)


def on_a_stack(function):
    return function, lambda params: (jnp.stack([layer["in"] for layer in params]),)


def contenders():
    """Each is a function, and a way to make its arguments from parameters."""
    polar = functools.partial(dro.polar, tolerance=0.05)
    shrinkage = functools.partial(dro.scale_by_shrinkage, smoothness=1.0)
    return {
        "`optax.contrib.muon`": updating(optax.contrib.muon(0.02)),
        "`drosd`": updating(dro.drosd(0.02)),
        "with weight decay": updating(dro.drosd(0.02, weight_decay=0.1)),
        "with `joint=True`": updating(dro.drosd(0.02, joint=True)),
        "`scale_by_wasserstein`": updating(dro.scale_by_wasserstein()),
        "with `Frobenius`": updating(dro.scale_by_wasserstein(norm=dro.Frobenius())),
        "with `Schatten(3)`": updating(dro.scale_by_wasserstein(norm=dro.Schatten(3))),
        "`scale_by_shrinkage`, `MicrobatchNoise`": updating(shrinkage(dro.MicrobatchNoise(0.75))),
        "`scale_by_moment_set`": updating(dro.scale_by_moment_set(0.5)),
        'with `"diagonal"`': updating(dro.scale_by_moment_set(0.5, "diagonal")),
        "`moment_set_value`": (
            functools.partial(dro.moment_set_value, gamma=0.5),
            lambda params: (params, make_samples(params)),
        ),
        "`certified_descent`": updating(dro.certified_descent()),
        "`polar`, exact": on_a_stack(dro.polar),
        "`polar`, tolerance 0.05": on_a_stack(polar),
        'with `"newton_schulz"`': on_a_stack(functools.partial(polar, method="newton_schulz")),
        "gradient of `nuclear_norm`": on_a_stack(jax.grad(lambda x: dro.nuclear_norm(x).sum())),
    }


def rows():
    models = [make_params(*size) for size in ((40, 2), (300, 2), (300, 20))]
    for name, (function, make_arguments) in contenders().items():
        calls, workspaces = {}, []
        for index, arguments in enumerate(map(make_arguments, models)):
            calls[index], compile_time, workspace = compiled_call(function, *arguments)
            workspaces.append(workspace)
        calls["eager"] = functools.partial(function, *calls[0].args)
        times = median_seconds(calls, rounds=3, turn=0.02)
        cells = [f"{1e3 * times[key]:.2f}" for key in (0, "eager", 1, 2)]
        yield name, *cells, "{:.0f}, {:.0f}".format(*workspaces[1:]), f"{compile_time:.1f}"


if __name__ == "__main__":
    print(describe_machine())
    times = ["Small, ms", "Small and eager, ms", "Middle, ms", "Large, ms"]
    print_table(["Function", *times, "Workspace, MB: middle, large", "Compile large, s"], rows())
