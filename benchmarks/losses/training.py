"""True test risk against training time: `python -m benchmarks.losses.training [mlp ...]`.

Every run is Adam on batches of 128, with a cosine decay over its own length. Its time is its steps
times the median time of a step, with all methods taking turns on the same trained model.
"""

import functools
import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import dro_optax as dro
from benchmarks import plots
from benchmarks.losses import networks
from benchmarks.timing import describe_machine, median_seconds, print_table

BATCH, RATE, BUDGET, PGD_STEPS = 128, 0.01, 5.0, 7
SIGMAS = {"mlp": 0.1, "cnn": 0.1, "transformer": 0.2}
TEST_ROWS = {"mlp": 512, "cnn": 512, "transformer": 256}
ESTIMATORS = {
    "MeanShift(1)": dro.MeanShift(1),
    "MeanShift(2)": dro.MeanShift(2),
    "MonteCarlo(8)": dro.MonteCarlo(8),
    "Multilevel(5)": dro.Multilevel(5),
    "default": dro.ImportanceSampling(),
    "refine=False": dro.ImportanceSampling(refine=False),
    "Annealed(4, 16)": dro.Annealed(4, 16),
}
PEERS = {"dro": None, "skwdro": 0.5}  # the share of importance sampling
SHORT, LONG = [50, 100, 200, 400, 800], [50, 100, 200, 400, 800, 1600, 3200]
LENGTHS = {
    "mlp": dict.fromkeys(["plain", "MeanShift(1)", "MeanShift(2)", "MonteCarlo(8)", "PGD"], LONG)
    | dict.fromkeys(["default", "refine=False", "Multilevel(5)", *PEERS], SHORT)
    | {"Annealed(4, 16)": SHORT[:3]},
    "cnn": dict.fromkeys(["plain", "MeanShift(2)", "default"], (300,)),
    "transformer": dict.fromkeys(["plain", "MeanShift(2)", "default"], (800,)),
}


class Study:
    def __init__(self, name):
        self.name, self.network = name, getattr(networks, name)()
        self.kernel = dro.Gaussian(SIGMAS[name] ** 2)
        self.radius = BUDGET * self.kernel.epsilon
        self.step = jax.jit(self._step, static_argnums=0)
        self.test = jax.jit(self._test)

    def _risk(self, estimator, params, key, x, y):
        ball = dro.Sinkhorn(self.kernel, self.radius, estimator=estimator)
        loss = functools.partial(self.network.loss, params)
        return dro.risk(loss, self.network.embed(params, x), y, ambiguity=ball, key=key)

    def _test(self, params):
        """The true test risk, and its λ."""
        rows = networks.take(self.network.test, slice(TEST_ROWS[self.name]))
        value, info = self._risk(dro.Annealed(8, 32), params, jax.random.key(0), *rows)
        return value, info.multiplier

    def _attack(self, params, key, x, y):
        """PGD from a draw of the kernel, as far as the budget would shift a linear loss."""
        reach = (2 * self.radius) ** 0.5
        x += self.kernel.epsilon**0.5 * jax.random.normal(key, x.shape)

        def ascend(_, move):
            slope = jax.grad(lambda z: self.network.loss(params, z, y).sum())(x + move)
            length = jnp.linalg.norm(slope, axis=1, keepdims=True) + 1e-30
            move += 2.5 * reach / PGD_STEPS * slope / length
            return move / jnp.maximum(jnp.linalg.norm(move, axis=1, keepdims=True) / reach, 1)

        return x + jax.lax.fori_loop(0, PGD_STEPS, ascend, jnp.zeros_like(x))

    def _objective(self, params, method, key, x, y):
        if method in ESTIMATORS:
            return self._risk(ESTIMATORS[method], params, key, x, y)[0]
        x = self.network.embed(params, x)
        if method == "PGD":
            x = self._attack(jax.lax.stop_gradient(params), key, x, y)
        return self.network.loss(params, x, y).mean()

    def _step(self, method, params, state, rate, number, x, y):
        gradient = jax.grad(self._objective)(params, method, jax.random.key(number), x, y)
        updates, state = optax.scale_by_adam().update(gradient, state)
        return jax.tree.map(lambda old, update: old - rate * update, params, updates), state

    def stepper(self, method, params):
        """`step(rate, number, rows)`, and a function that reads the parameters."""
        if method in PEERS:
            return self._peer_stepper(method, params)
        carry = [params, optax.scale_by_adam().init(params)]

        def step(rate, number, rows):
            carry[:] = self.step(
                method, *carry, rate, number, *networks.take(self.network.train, rows)
            )
            return carry

        return step, lambda: carry[0]

    def _peer_stepper(self, method, params):
        """The peers solve for no λ, so they are handed that of a robustly trained model."""
        import torch

        from benchmarks import peers

        layers = [torch.nn.Linear(*matrix.shape) for matrix, _ in params]
        for layer, (matrix, bias) in zip(layers, params, strict=True):
            layer.weight.data, layer.bias.data = (
                peers.as_tensor(matrix).T.contiguous(),
                peers.as_tensor(bias),
            )
        model = torch.nn.Sequential(*[m for layer in layers for m in (layer, torch.nn.ReLU())][:-1])
        arguments = model, torch.nn.CrossEntropyLoss(reduction="none"), *self.network.train
        multiplier = float(self.test(self.robust_params)[1])
        options = {"epsilon": self.kernel.epsilon, "multiplier": multiplier, "num_samples": 32}
        if method == "dro":
            objective = peers.dro_dual(*arguments, **options)
        else:
            objective = peers.skwdro_dual(
                *arguments, **options, share=PEERS[method], batch_size=BATCH
            )
        optimizer = torch.optim.Adam(model.parameters())

        def step(rate, number, rows):
            optimizer.param_groups[0]["lr"] = rate
            optimizer.zero_grad()
            objective(rows).backward()
            optimizer.step()

        return step, lambda: [(a.weight.data.numpy().T, a.bias.data.numpy()) for a in layers]

    def train(self, method, steps):
        step, read = self.stepper(method, self.network.params)
        batches = np.random.default_rng(0).integers(len(self.network.train[0]), size=(steps, BATCH))
        for number, rows in enumerate(batches):
            step(float(RATE * (1 + np.cos(np.pi * number / steps)) / 2), number, rows)
        return read()

    @functools.cached_property
    def robust_params(self):
        return self.train("MeanShift(2)", 300)

    def risks(self, method):
        lengths = LENGTHS[self.name][method]
        return {steps: float(self.test(self.train(method, steps))[0]) for steps in lengths}

    def step_seconds(self):
        def timed(method):
            step, rng = self.stepper(method, self.robust_params)[0], np.random.default_rng(0)
            return lambda: step(0.0, 0, rng.integers(len(self.network.train[0]), size=BATCH))

        return median_seconds({method: timed(method) for method in LENGTHS[self.name]}, turn=0.1)


def report(name, risks, seconds):
    def row(method):
        reached = ", ".join(f"{risk:.3f} ({steps})" for steps, risk in risks[method].items())
        ratio = seconds[method] / seconds["plain"]
        return method, f"{1e3 * seconds[method]:.2f}", f"{ratio:.1f}", reached

    print_table([name, "Step, ms", "× plain", "True test risk (steps)"], map(row, risks))
    if name != "mlp":
        return
    figure, axes = plt.subplots(figsize=(8.5, 4.5), layout="constrained")
    for (method, curve), colour in zip(risks.items(), [*plt.cm.tab10.colors, "k"], strict=True):
        times, style = (
            seconds[method] * np.array(list(curve)),
            "o-" if method in ESTIMATORS else "s--",
        )
        axes.semilogx(times, list(curve.values()), style, color=colour, label=method, markersize=4)
    axes.set(xlabel="Training time, s", ylabel="True test risk at σ = 0.1 and 5 nats")
    axes.set_ylim(0.8, 1.7)  # plain training leaves the plot
    axes.grid(alpha=0.3, which="both")
    figure.legend(loc="outside right center")
    plots.save(figure, "risk-against-training-time")


if __name__ == "__main__":
    print(describe_machine())
    for name in sys.argv[1:] or LENGTHS:
        study = Study(name)
        report(
            name, {method: study.risks(method) for method in LENGTHS[name]}, study.step_seconds()
        )
