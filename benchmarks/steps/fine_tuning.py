"""Fine-tunes the pretrained distilgpt2 on the King James Bible, from its flat safetensors tree.

    python -m benchmarks.steps.fine_tuning [--blocks 1] [--steps 30] [--optimizers drosd Muon]

The last `--blocks` of the six blocks are trained, and with all six the embeddings too. Every
optimizer sees the same batches and gets the same search for its rate, on validation text. The
reported loss is on other text again.
"""

import argparse
import functools
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import optax
from huggingface_hub import hf_hub_download
from safetensors.flax import load_file
from tokenizers import Tokenizer

import dro_optax as dro
from benchmarks.timing import describe_machine, print_table

MODEL = "distilbert/distilgpt2"
BLOCKS, HEADS = 6, 12
BATCH, LENGTH = 4, 64
HELD_OUT_BATCHES = 8
FIRST_RATE, RATE_FACTOR = 1e-3, 3
RMS = 0.2  # Gives Muon's and drosd's rates the units of AdamW's.


def muon(rate):
    """Optax's Muon would take the embeddings for matrices, so it is told which are."""

    def axes(params):
        matrix = optax.contrib.MuonDimensionNumbers()
        return {k: matrix if ".h." in k and np.ndim(x) == 2 else None for k, x in params.items()}

    return optax.contrib.muon(rate, consistent_rms=RMS, muon_weight_dimension_numbers=axes)


OPTIMIZERS = {
    "AdamW": lambda rate: optax.adamw(rate, weight_decay=0.0),
    "Muon": muon,
    "drosd": lambda rate: dro.drosd(rate, consistent_rms=RMS),
    "whitened": lambda rate: dro.drosd(rate, consistent_rms=RMS, whitening=dro.Kronecker()),
}


def layer_norm(params, name, x):
    return jax.nn.standardize(x, epsilon=1e-5) * params[f"{name}.weight"] + params[f"{name}.bias"]


def linear(params, name, x):
    return x @ params[f"{name}.weight"] + params[f"{name}.bias"]


def block(params, index, x):
    name = f"transformer.h.{index}"
    fused = linear(params, f"{name}.attn.c_attn", layer_norm(params, f"{name}.ln_1", x))
    heads = (part.reshape(*x.shape[:2], HEADS, -1) for part in jnp.split(fused, 3, -1))
    mixed = jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape)
    x += linear(params, f"{name}.attn.c_proj", mixed)
    hidden = linear(params, f"{name}.mlp.c_fc", layer_norm(params, f"{name}.ln_2", x))
    return x + linear(params, f"{name}.mlp.c_proj", jax.nn.gelu(hidden))


def through_blocks(params, x, start, stop):
    """From tokens if `start` is zero, and from the activations before that block otherwise."""
    if start == 0 < stop:
        x = params["transformer.wte.weight"][x] + params["transformer.wpe.weight"][:LENGTH]
    return functools.reduce(lambda x, index: block(params, index, x), range(start, stop), x)


def text_batches(count):
    """Random windows of the text that do not overlap, as [count, batch, length + 1] tokens."""
    text = subprocess.check_output(["bible", "-l1000", "Gen1:1-Deu34:12"], text=True)
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    tokens = np.array(tokenizer.encode(" ".join(text.split())).ids)
    windows = tokens[: -(len(tokens) % (LENGTH + 1)) or None].reshape(-1, LENGTH + 1)
    chosen = np.random.default_rng(0).permutation(windows)[: count * BATCH]
    return chosen.reshape(count, BATCH, -1)


class FineTuning:
    def __init__(self, blocks, steps):
        weights = load_file(hf_hub_download(MODEL, "model.safetensors"))
        self.first, self.steps = BLOCKS - blocks, steps
        trained = (*(f"transformer.h.{i}." for i in range(self.first, BLOCKS)), "transformer.ln_f")
        self.start = {
            name: x
            for name, x in weights.items()
            # "attn.bias" is the causal mask.
            if (name.startswith(trained) or self.first == 0) and not name.endswith(".attn.bias")
        }
        self.frozen = {name: x for name, x in weights.items() if name not in self.start}
        # The frozen blocks run once for all the optimizers.
        inputs = jax.jit(functools.partial(through_blocks, start=0, stop=self.first))
        tokens = text_batches(2 * HELD_OUT_BATCHES + steps)
        batches = [(inputs(weights, x[:, :-1]), x[:, 1:]) for x in tokens]
        self.validation = batches[:HELD_OUT_BATCHES]
        self.test = batches[HELD_OUT_BATCHES : 2 * HELD_OUT_BATCHES]
        self.training = batches[2 * HELD_OUT_BATCHES :]
        self.compiled_loss = jax.jit(self.loss)

    def loss(self, params, frozen, batch):
        params, (x, targets) = frozen | params, batch
        x = layer_norm(params, "transformer.ln_f", through_blocks(params, x, self.first, BLOCKS))
        logits = x @ params["transformer.wte.weight"].T
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()

    def evaluate(self, params, batches):
        return float(np.mean([self.compiled_loss(params, self.frozen, x) for x in batches]))

    def tune(self, build):
        """The best rate on a grid, which is widened until both neighbours are worse."""

        @jax.jit
        def step(params, state, frozen, batch, rate):
            tx = build(optax.linear_schedule(rate, 0.0, self.steps))
            updates, state = tx.update(jax.grad(self.loss)(params, frozen, batch), state, params)
            return optax.apply_updates(params, updates), state

        @functools.cache
        def train(point):
            params, rate = self.start, FIRST_RATE * RATE_FACTOR**point
            state = build(optax.constant_schedule(rate)).init(params)
            for batch in self.training:
                params, state = step(params, state, self.frozen, batch, rate)
            return self.evaluate(params, self.validation), rate, params

        point = 0
        while (best := min(point, point - 1, point + 1, key=lambda x: train(x)[0])) != point:
            point = best
        validation, rate, params = train(point)
        return f"{rate:.1e}", f"{validation:.3f}", f"{self.evaluate(params, self.test):.3f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=1, choices=range(1, BLOCKS + 1))
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--optimizers", nargs="+", default=OPTIMIZERS, choices=OPTIMIZERS)
    options = parser.parse_args()
    task = FineTuning(options.blocks, options.steps)
    print(describe_machine(), dro.Layout().describe(task.start), sep="\n")

    def rows():
        before = (task.evaluate(task.start, text) for text in (task.validation, task.test))
        yield "pretrained", "", *(f"{loss:.3f}" for loss in before)
        for name in options.optimizers:
            yield name, *task.tune(OPTIMIZERS[name])

    print_table(["Optimizer", "Best rate", "Validation loss", "Test loss"], rows())


if __name__ == "__main__":
    main()
