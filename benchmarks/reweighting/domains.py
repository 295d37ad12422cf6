"""Domain reweighting of a character model: `python -m benchmarks.reweighting.domains`.

The domains are three parts of the King James Bible, and shuffled characters, from which nothing but
their frequencies can be learned. The reference is a first model, trained on an even mixture.
"""

import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import optax

import dro_optax as dro
from benchmarks.timing import print_table

BOOKS = {"History": "Gen1:1-2Chr36:23", "Psalms": "Ps1:1-150:6", "Epistles": "Rom1:1-Jude1:25"}
DOMAINS, MIXTURE = [*BOOKS, "Shuffled"], [0.85, 0.05, 0.05, 0.05]
STEPS, BATCH, LENGTH, CONTEXT, ALPHABET = 2000, 32, 16, 6, 128
TX = optax.adam(optax.linear_schedule(1e-2, 0, STEPS))


def load():
    """For each domain, passages [count, CONTEXT + LENGTH] to train on, and a tenth held out."""
    texts = [subprocess.check_output(["bible", "-l1000", verses]) for verses in BOOKS.values()]
    texts = [np.frombuffer(text, np.uint8).astype(np.int32) for text in texts]
    texts.append(np.random.default_rng(0).permutation(texts[0]))
    size = CONTEXT + LENGTH
    passages = [text[: len(text) // size * size].reshape(-1, size) for text in texts]
    return [np.delete(each, np.s_[::10], 0) for each in passages], [
        each[::10][:1000] for each in passages
    ]


def token_losses(params, passages):
    """[batch, LENGTH], from a network on the last few characters."""
    embedded = params["embedding"][passages]
    contexts = jnp.concatenate([embedded[:, k : k + LENGTH] for k in range(CONTEXT)], -1)
    logits = jax.nn.relu(contexts @ params["hidden"]) @ params["head"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, passages[:, CONTEXT:])


def train(data, mixture, ambiguity, reference=None):
    """The parameters, and each domain's mean share of the weight."""
    rng, tracker = np.random.default_rng(0), dro.online(ambiguity)
    shapes = {"embedding": (ALPHABET, 12), "hidden": (12 * CONTEXT, 96), "head": (96, ALPHABET)}
    params = {name: np.float32(rng.normal(size=s) / s[0] ** 0.5) for name, s in shapes.items()}
    ids = rng.choice(len(data), (STEPS, BATCH), p=mixture)
    passages = np.choose(ids[..., None], [rng.choice(each, ids.shape) for each in data])

    def step(carry, batch):
        (params, tx_state, state), (passages, ids) = carry, batch

        def objective(params):
            baseline = 0 if reference is None else token_losses(reference, passages)
            return tracker.loss(state, token_losses(params, passages) - baseline, ids)

        gradient, state = jax.grad(objective, has_aux=True)(params)
        updates, tx_state = TX.update(gradient, tx_state)
        shares = state.duals.shares if state.duals else jnp.array(mixture)
        return (optax.apply_updates(params, updates), tx_state, state), shares

    carry, shares = jax.lax.scan(step, (params, TX.init(params), tracker.init()), (passages, ids))
    return carry[0], shares.mean(0)


def rows():
    (data, held_out), plain, groups = load(), dro.SampleAverage(), dro.Groups(len(DOMAINS))
    runs = {"The data's mixture": train(data, MIXTURE, plain)}
    runs["An even mixture: the reference"] = reference = train(data, [0.25] * 4, plain)
    runs["Group DRO on the losses"] = train(data, MIXTURE, groups)
    runs["Group DRO on the excess losses"] = proxy = train(data, MIXTURE, groups, reference[0])
    learned = np.float64(proxy[1])
    runs["Sampling by those weights"] = train(data, learned / learned.sum(), plain)
    for name, (params, shares) in runs.items():
        losses = [token_losses(params, each).mean() for each in held_out]
        yield (
            name,
            *(f"{loss:.3f} ({share:.0%})" for loss, share in zip(losses, shares, strict=True)),
        )


if __name__ == "__main__":
    print_table(["Trained on", *DOMAINS], rows())
