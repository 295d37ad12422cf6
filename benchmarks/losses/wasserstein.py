"""Accuracy and time of the Wasserstein and adversarial risks.

python -m benchmarks.losses.wasserstein [convex] [network] [stumps] [time]
"""

import functools
import math
import sys

import jax
import jax.numpy as jnp
import numpy as np

import dro_optax as dro
from benchmarks.timing import compiled_call, describe_machine, median_seconds, print_table
from references import transport_problems as problems

KEY = jax.random.key(0)
PIXELS = {"lower": 0.0, "upper": 1.0}
NORMS = {1: "ℓ₁", 2: "ℓ₂", math.inf: "ℓ∞"}


def risk(loss, x, y=None, *, p, **ball):
    """p = None is the adversarial risk at temperature zero."""
    if p is None:
        return dro.adversarial_risk(loss, KEY, x, y, temperature=0.0, **ball)
    return dro.wasserstein_risk(loss, x, y, p=p, **ball)


def percent(share):
    return f"{100 * share:+.2f}"


def convex():
    """The largest shortfall over three radii, with a box and without, in % of the premium."""
    find = jax.jit(
        lambda pieces, order, **ball: risk(pieces.loss, problems.X, order=order, **ball),
        static_argnums=1,
    )

    def worst(name, order, powers):
        pieces, shortfalls = problems.PROBLEMS[name], []
        for ball in (ball for p in powers for ball in problems.balls(name, p, order)):
            options = {key: float(number) for key, number in ball.items() if key != "order"}
            options["p"] = None if ball["p"] == math.inf else options["p"]
            shortfalls.append(pieces.shortfall(find(pieces, order, **options), **ball))
        return f"{100 * max(0, *shortfalls):.2f}" if shortfalls else ""

    columns = {f"Wasserstein, {name}": (order, (1, 2)) for order, name in NORMS.items()}
    columns |= {f"Adversarial, {NORMS[order]}": (order, (math.inf,)) for order in (2, math.inf)}
    rows = (
        [name, *(worst(name, *each) for each in columns.values())] for name in problems.PROBLEMS
    )
    print_table(["Loss", *columns], rows)


def network():
    """The premium over that of targeted attacks with restarts, in %."""
    layers, x, y = problems.digits_network()
    loss = functools.partial(problems.digits_loss, layers)
    find = jax.jit(
        functools.partial(risk, loss, x, y, **PIXELS), static_argnames=("order", "restarts")
    )
    planned, plain = problems.digits_transport(layers, x, y, **PIXELS), loss(x, y).mean()

    def row(p, order, radii):
        references = [
            planned(p, r) if p else problems.digits_attack(layers, x, y, r, order, **PIXELS).mean()
            for r in radii
        ]

        def excess(**options):
            values = np.array([find(p=p, order=order, radius=r, **options) for r in radii])
            return ", ".join(map(percent, (values - plain) / (np.array(references) - plain) - 1))

        name = f"Wasserstein, p = {p:g}" if p else f"Adversarial, {NORMS[order]}"
        return name, ", ".join(map(str, radii)), excess(), excess(restarts=0)

    lengths = 0.2, 0.5, 1.5
    cases = (
        (1.0, 2, lengths),
        (2.0, 2, lengths),
        (None, 2, lengths),
        (None, math.inf, (0.03, 0.1, 0.3)),
    )
    print_table(["Risk", "Radii", "Default", "`restarts=0`"], (row(*case) for case in cases))


def stumps():
    """The premium over the enumerated one, in %."""
    model, radii = problems.stumps(), (0.05, 0.3, 1.0)
    plain = model.model.predict(model.x).mean()

    def row(order):
        p = None if order == math.inf else order
        find = jax.jit(lambda radius: risk(model.loss, model.x, p=p, order=order, radius=radius))
        return NORMS[order], *(
            percent((find(r) - plain) / model.premium(order, r) - 1) for r in radii
        )

    print_table(["Norm, with p its order", *(f"Radius {r}" for r in radii)], map(row, NORMS))


def time():
    """A value and its gradient on 256 digits."""
    layers, x, y = problems.digits_network(256)
    theta, signs = np.linspace(-1, 1, 64, dtype=np.float32), np.float32(2 * (y % 2) - 1)

    def on_network(**ball):
        return lambda layers: risk(functools.partial(problems.digits_loss, layers), x, y, **ball)

    def logistic(theta):
        return risk(lambda z, y: jax.nn.softplus(-y * (z @ theta)), x, signs, p=2, radius=0.5)

    def attacked(layers):
        return jnp.mean(problems.digits_attack(layers, x, y, 0.1, math.inf))

    cube = {"p": None, "order": math.inf, "radius": 0.1}
    gradients = {
        "The plain loss": (lambda layers: problems.digits_loss(layers, x, y).mean(), layers),
        "`wasserstein_risk`": (on_network(p=2, radius=0.5), layers),
        "with `restarts=0`": (on_network(p=2, radius=0.5, restarts=0), layers),
        "on a logistic regression": (logistic, theta),
        "`adversarial_risk`": (on_network(**cube), layers),
        "with `restarts=0, search_steps=4`": (
            on_network(**cube, restarts=0, search_steps=4),
            layers,
        ),
    }
    calls = {name: compiled_call(jax.value_and_grad(f), at) for name, (f, at) in gradients.items()}
    calls["Targeted PGD with restarts, value only"] = compiled_call(attacked, layers)
    seconds = median_seconds({name: call[0] for name, call in calls.items()}, rounds=5)
    rows = (
        (name, f"{1e3 * seconds[name]:.1f}", f"{c[1]:.1f}", f"{c[2]:.0f}")
        for name, c in calls.items()
    )
    print_table(["", "Time, ms", "Compiling, s", "Workspace, MB"], rows)


if __name__ == "__main__":
    print(describe_machine())
    tables = {table.__name__: table for table in (convex, network, stumps, time)}
    for name in sys.argv[1:] or tables:
        tables[name]()
