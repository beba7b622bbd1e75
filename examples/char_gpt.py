"""Train a small GPT on Python's own help texts, a character at a time, with HIPS autograd.

pip install autograd
python examples/char_gpt.py            # Ctrl-C saves and stops
python examples/char_gpt.py --resume   # ends with the weights of a run that never stopped
"""

import argparse
import os
import signal
import sys
from pathlib import Path
from pydoc_data.topics import topics

# Matrices this small gain little from BLAS's threads, and on a busy machine they lose a lot.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import autograd.numpy as np
from autograd import value_and_grad
from autograd.tracer import getval

import optimcore as oc

CONTEXT, WIDTH, HEADS, LAYERS = 32, 64, 4, 2
BATCH, UPDATE_EVERY = 8, 2
BATCHES_PER_SAVE = 500

TEXT = "".join(topics.values())
ALPHABET, TOKENS = np.unique(list(TEXT), return_inverse=True)


def init_params(rng):
    """Return the matrices, and apart from them the biases and gains, which must not decay."""
    shapes = {"tokens": (len(ALPHABET), WIDTH), "positions": (CONTEXT, WIDTH)}
    linears = {"head": (WIDTH, len(ALPHABET))}
    norms = ["norm"]
    for i in range(LAYERS):
        linears |= {f"{i}.{name}": (WIDTH, WIDTH) for name in ("query", "key", "value", "mix")}
        linears |= {f"{i}.up": (WIDTH, 4 * WIDTH), f"{i}.down": (4 * WIDTH, WIDTH)}
        norms += [f"{i}.attention_norm", f"{i}.mlp_norm"]
    shapes |= {f"{name}.weight": shape for name, shape in linears.items()}
    matrices = {name: 0.05 * rng.standard_normal(s, np.float32) for name, s in shapes.items()}
    vectors = {f"{name}.bias": np.zeros(n, np.float32) for name, (_, n) in linears.items()}
    vectors |= {f"{name}.gain": np.ones(WIDTH, np.float32) for name in norms}
    return matrices, vectors


def log_softmax(x):
    x = x - np.max(getval(x), axis=-1, keepdims=True)  # The shift has no gradient.
    return x - np.log(np.sum(np.exp(x), axis=-1, keepdims=True))


def predict(params, tokens):
    """Return the log-probabilities of the next character, in a row for each of `tokens`."""
    p = {name: value for group in params for name, value in group.items()}
    batch, length = tokens.shape
    future = np.triu(np.full((length, length), -1e9, np.float32), 1)

    def linear(name, x):
        return x @ p[f"{name}.weight"] + p[f"{name}.bias"]

    def norm(name, x):
        return (
            x * (np.sum(x * x, axis=-1, keepdims=True) / WIDTH + 1e-5) ** -0.5 * p[f"{name}.gain"]
        )

    def attention(i, x):
        query, key, value = (
            linear(f"{i}.{name}", x).reshape(batch, length, HEADS, -1).swapaxes(1, 2)
            for name in ("query", "key", "value")
        )
        scores = query @ key.swapaxes(2, 3) * (WIDTH / HEADS) ** -0.5 + future
        mixed = np.exp(log_softmax(scores)) @ value
        return linear(f"{i}.mix", mixed.swapaxes(1, 2).reshape(-1, WIDTH))

    x = (p["tokens"][tokens] + p["positions"][:length]).reshape(-1, WIDTH)
    for i in range(LAYERS):
        x = x + attention(i, norm(f"{i}.attention_norm", x))
        hidden = linear(f"{i}.up", norm(f"{i}.mlp_norm", x))
        x = x + linear(f"{i}.down", hidden * (hidden > 0))
    return log_softmax(linear("head", norm("norm", x)))


@value_and_grad
def loss_and_grads(params, windows):
    targets = windows[:, 1:].ravel()
    log_probs = predict(params, windows[:, :-1])
    return -np.sum(log_probs[np.arange(len(targets)), targets]) / len(targets)


def sample(params, rng, length=300):
    tokens = list(np.searchsorted(ALPHABET, list("The ")))
    while len(tokens) < length:
        log_probs = predict(params, np.array([tokens[-CONTEXT:]]))[-1]
        # The largest after Gumbel noise is a draw from the softmax, here at temperature 0.7.
        tokens.append(np.argmax(log_probs + 0.7 * rng.gumbel(size=len(ALPHABET))))
    return "".join(ALPHABET[tokens])


def show_progress(opt, steps, loss):
    bar = "#" * (24 * opt.steps // steps)
    line = f"[{bar:.<24}] {opt.steps}/{steps}  loss {loss:.3f}  lr {opt.lr:.1e}"
    print(f"\r{line}", end="", file=sys.stderr, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=2000, help="updates in the whole run")
    parser.add_argument("--checkpoint", type=Path, default=Path("char_gpt.safetensors"))
    parser.add_argument("--resume", action="store_true", help="go on from the checkpoint")
    parser.add_argument("--state-dtype", choices=["bfloat16", "int8"], help="for Adam's moments")
    parser.add_argument("--seed", type=int, default=0, help="of the first weights and the batches")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be 1 or more")
    if args.seed < 0:
        parser.error("--seed must be 0 or more")

    rng = np.random.default_rng(args.seed)
    params = matrices, vectors = init_params(rng)
    opt = oc.AdamW(
        [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}],
        lr=oc.warmup_cosine_decay_schedule(0.0, 5e-3, args.steps // 20, args.steps),
        weight_decay=0.1,
        clip_norm=1.0,
        update_every=UPDATE_EVERY,
        state_dtype=args.state_dtype,
    )

    # What the optimizer cannot know of goes into the checkpoint as `extra`.
    run = {"steps": args.steps, "batches": 0, "loss": float(np.log(len(ALPHABET)))}
    if args.resume:
        try:
            run = oc.load(args.checkpoint, opt)
        except (OSError, ValueError) as error:
            parser.error(f"cannot resume: {error}")
        if run["steps"] != args.steps:  # A schedule is code, so the file does not hold it.
            parser.error(f"this run began with --steps {run['steps']}; resume it with the same")
        rng.bit_generator.state = run["rng"]

    def save():
        oc.save(args.checkpoint, opt, extra=run | {"rng": rng.bit_generator.state})

    # KeyboardInterrupt could come between drawing a batch and stepping on it, and that batch would
    # be lost. So Ctrl-C is only noted, and the loop stops between batches.
    interrupts = []
    usual_handler = signal.signal(signal.SIGINT, lambda number, frame: interrupts.append(number))
    while opt.steps < args.steps and not interrupts:
        starts = rng.integers(len(TOKENS) - CONTEXT, size=(BATCH, 1))
        loss, grads = loss_and_grads(params, TOKENS[starts + np.arange(CONTEXT + 1)])
        opt.step(grads)
        run["batches"] += 1
        run["loss"] += 0.05 * (float(loss) - run["loss"])
        show_progress(opt, args.steps, run["loss"])
        if run["batches"] % BATCHES_PER_SAVE == 0:
            save()
    save()
    signal.signal(signal.SIGINT, usual_handler)
    print(file=sys.stderr)

    if opt.steps < args.steps:
        print(f"Saved {args.checkpoint} after {run['batches']} batches; go on with --resume.")
        sys.exit(128 + signal.SIGINT)
    print(f"training loss: {run['loss']:.3f}\n\n{sample(params, rng)}")


if __name__ == "__main__":
    main()
