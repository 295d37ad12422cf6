"""Every loss, jitted and eager, on a small and a large input and on ten times as many rows."""

import argparse
import functools
import math

import jax

import dro_optax as dro
from benchmarks.losses.speed import BALL, make_problem, network, robust
from benchmarks.timing import compiled_call, describe_machine, median_seconds, print_table


def worst(params, key, x, y):
    result = dro.worst_case(network(params), key, x, y, **BALL)
    return result.value + result.standard_error * result.reliable


def reweighted(params, key, x, y):
    return dro.kl_loss(network(params)(x, y), radius=0.1)


def moved(params, key, x, y):
    return dro.wasserstein_risk(network(params), x, y, radius=0.5)


def attacked(params, key, x, y):
    ball = {"radius": 0.1, "order": math.inf, "temperature": 0.1}
    return dro.adversarial_risk(network(params), key, x, y, **ball)


def sinkhorn(**options):
    return jax.grad(functools.partial(robust, **options))


FUNCTIONS = {
    "`sinkhorn_risk`": sinkhorn(),
    "with `Laplace`": sinkhorn(kernel=dro.Laplace(0.1)),
    "with `PowerCost`": sinkhorn(kernel=dro.PowerCost(0.1, 1.5)),
    "with a truncated `Gaussian`": sinkhorn(kernel=dro.Gaussian(0.1, lower=-9)),
    "with `Multilevel(5)`, λ fixed": sinkhorn(estimator=dro.Multilevel(5), multiplier=1.0),
    "`kl_loss`": jax.grad(reweighted),
    "`wasserstein_risk`": jax.grad(moved),
    "`adversarial_risk`": jax.grad(attacked),
    "`worst_case` (no gradient)": worst,
}


def small_rows():
    problem = make_problem(100, 20, 50, 5)
    for name, function in FUNCTIONS.items():
        call, compile_time, _ = compiled_call(function, *problem)
        calls = {"jitted": call, "eager": functools.partial(function, *problem)}
        times = median_seconds(calls, rounds=3)
        yield name, f"{compile_time:.1f}", *(f"{1e3 * time:.1f}" for time in times.values())


def large_rows(sizes):
    problems = [make_problem(rows, 300, 100, 10) for rows in sizes]
    for name, function in FUNCTIONS.items():
        calls, _, workspaces = zip(*(compiled_call(function, *p) for p in problems), strict=True)
        times = median_seconds(dict(enumerate(calls)), rounds=3).values()
        yield name, *(f"{1e3 * time:.1f}" for time in times), *(f"{mb:.0f}" for mb in workspaces)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["small", "large"])
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 10_000])
    args = parser.parse_args()
    print(describe_machine())
    if args.part != "large":
        print_table(["Gradient of", "Compile, s", "ms", "Eager, ms"], small_rows())
    if args.part != "small":
        columns = [f"{rows:,} rows, {unit}" for unit in ("ms", "MB") for rows in args.rows]
        print_table(["Gradient of", *columns], large_rows(args.rows))
