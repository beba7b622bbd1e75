"""Train the GPT of examples/char_gpt.py with four optimizers, each with its rate tuned alike.

python -m benchmarks.optimizers
"""

import argparse
import json
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

# With one thread, CPU time is close to the time on an idle core, even if the machine is shared.
os.environ.update({f"{x}_NUM_THREADS": "1" for x in ("OPENBLAS", "MKL", "OMP", "OPTIMCORE")})

import numpy as np
from matplotlib.figure import Figure

import optimcore as oc
from benchmarks.text import table
from examples import char_gpt

NAMES = ("AdamW", "MuonAdamW", "SOAP", "AdamWScheduleFree")
RATES = tuple(0.0025 * 2**i for i in range(6))
BATCH = char_gpt.BATCH * char_gpt.UPDATE_EVERY
WEIGHT_DECAY = 0.1
TUNING_SEED = 0
POINTS = 16


class Point(NamedTuple):
    """The held-out loss after some steps, their CPU seconds, and the optimizer's share of those."""

    steps: float
    loss: float
    seconds: float
    optimizer_seconds: float


def split_text() -> tuple[np.ndarray, np.ndarray]:
    """Return the tokens to train on, and windows of the held-out ones."""
    # The help texts repeat whole sections, which would put held-out text into the training set.
    text = "\n\n".join(dict.fromkeys(char_gpt.TEXT.split("\n\n")))
    tokens, window = np.searchsorted(char_gpt.ALPHABET, list(text)), char_gpt.CONTEXT + 1
    blocks = tokens[: len(tokens) - len(tokens) % (16 * window)].reshape(-1, 16 * window)
    is_held_out = np.arange(len(blocks)) % 32 == 16
    return blocks[~is_held_out].ravel(), blocks[is_held_out].reshape(-1, window)


TRAINING, HELD_OUT = split_text()


def held_out_loss(params: Any) -> float:
    def loss(windows: np.ndarray) -> float:
        log_probs = char_gpt.predict(params, windows[:, :-1])
        return -log_probs[np.arange(len(log_probs)), windows[:, 1:].ravel()].mean()

    return float(np.mean(list(map(loss, np.split(HELD_OUT, len(HELD_OUT) // 16)))))


def make(name: str, params: Any, rate: float, steps: int) -> oc.Optimizer:
    matrices, vectors = params
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
    shared, warmup = {"weight_decay": WEIGHT_DECAY, "clip_norm": 1.0, "fused": True}, steps // 20
    if name == "AdamWScheduleFree":
        return oc.AdamWScheduleFree(groups, rate, warmup_steps=warmup, **shared)
    schedule = oc.warmup_cosine_decay_schedule(0.0, rate, warmup, steps)
    if name != "MuonAdamW":
        return getattr(oc, name)(groups, schedule, **shared)
    # With steps the size of AdamW's, one rate serves both parts, and so one sweep tunes them.
    groups[1]["adamw_weight_decay"] = 0.0
    return oc.MuonAdamW(
        groups,
        schedule,
        adamw_lr=rate,
        muon_mask=lambda group: {key: key[0].isdigit() and x.ndim == 2 for key, x in group.items()},
        adjust_lr_fn="match_rms_adamw",
        adamw_weight_decay=WEIGHT_DECAY,
        **shared,
    )


def train(name: str, rate: float, seed: int, steps: int, points: int) -> list[Point]:
    """Run once, and evaluate at even distances, off the clock."""
    rng = np.random.default_rng(seed)
    params = char_gpt.init_params(rng)
    opt, curve, seconds, own_seconds = make(name, params, rate, steps), [], 0.0, 0.0
    for stop in np.linspace(0, steps, points + 1)[1:].round():
        while opt.steps < stop:
            start = time.process_time()
            starts = rng.integers(len(TRAINING) - char_gpt.CONTEXT, size=(BATCH, 1))
            windows = TRAINING[starts + np.arange(char_gpt.CONTEXT + 1)]
            _, grads = char_gpt.loss_and_grads(params, windows)
            middle = time.process_time()
            opt.step(grads)
            end = time.process_time()
            seconds, own_seconds = seconds + end - start, own_seconds + end - middle
        if isinstance(opt, oc.AdamWScheduleFree):
            with opt.averaged():
                loss = held_out_loss(params)
        else:
            loss = held_out_loss(params)
        curve.append(Point(stop, loss, seconds, own_seconds))
    return curve


def measure(steps: int, rates: Sequence[float], seeds: int) -> dict[str, Any]:
    """Return each optimizer's sweep, its best rate, and its curves at that rate on new seeds."""
    results: dict[str, Any] = {}
    for name in NAMES:
        sweep = [train(name, rate, TUNING_SEED, steps, 1)[-1].loss for rate in rates]
        results[name] = {"sweep": sweep, "rate": rates[int(np.argmin(sweep))], "curves": []}
        print(f"{name}: {np.round(sweep, 3)}", flush=True)
    # The optimizers take turns, so that a slow spell of the machine is shared among them.
    for seed in range(TUNING_SEED + 1, TUNING_SEED + 1 + seeds):
        for name, result in results.items():
            result["curves"].append(train(name, result["rate"], seed, steps, min(POINTS, steps)))
    return {"steps": steps, "rates": list(rates), "results": results}


def curves_of(result: dict[str, Any]) -> Point:
    """Return each field as an array, with a row for each seed."""
    return Point(*np.moveaxis(np.array(result["curves"]), -1, 0))


def tables(record: dict[str, Any]) -> str:
    rates, results, rows, sweeps = record["rates"], record["results"], [], []
    for name, result in results.items():
        runs, rate = curves_of(result), result["rate"]
        final = runs.loss[:, -1]
        rows.append(
            [
                name,
                f"{rate:g}" + (" (the grid's edge)" if rate in (rates[0], rates[-1]) else ""),
                f"{final.mean():.3f}",
                f"{final.min():.3f} to {final.max():.3f}",
                f"{runs.seconds[:, -1].mean():.1f}",
                f"{1e3 * runs.optimizer_seconds[:, -1].mean() / record['steps']:.1f}",
            ]
        )
        sweeps.append([name, *(f"{loss:.3f}" for loss in result["sweep"])])
    header = ["Optimizer", "Best rate", "Loss", "Range", "CPU seconds", "`step`, ms"]
    return f"{table(header, rows)}\n\n{table(['Rate', *map('{:g}'.format, rates)], sweeps)}\n"


def chart(record: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(8, 3.3), dpi=100, layout="constrained")
    by_steps, by_time = figure.subplots(1, 2, sharey=True)
    curves = {name: curves_of(result) for name, result in record["results"].items()}
    for (name, runs), style in zip(curves.items(), ("-", "--", "-.", ":"), strict=True):
        for axes, x in ((by_steps, runs.steps.mean(0)), (by_time, runs.seconds.mean(0))):
            (line,) = axes.plot(x, runs.loss.mean(0), style, label=name)
            low, high = runs.loss.min(0), runs.loss.max(0)
            axes.fill_between(x, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    for axes, label in ((by_steps, "Steps"), (by_time, "CPU seconds")):
        axes.set(xlabel=label, xlim=(0, None))
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    by_steps.set_ylabel("Held-out loss, nats a character")
    by_time.legend(frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=800, help="updates in a run")
    parser.add_argument("--rates", type=float, nargs="+", default=RATES, help="the grid")
    parser.add_argument("--seeds", type=int, default=3, help="runs at each best rate")
    parser.add_argument("--output", type=Path, default=Path("benchmarks/results"))
    args = parser.parse_args()
    if args.steps < 1 or args.seeds < 1 or not min(args.rates) > 0:
        parser.error("--steps, --seeds and --rates must be above 0")
    args.output.mkdir(parents=True, exist_ok=True)

    record = measure(args.steps, sorted(args.rates), args.seeds)
    (args.output / "optimizers.json").write_text(json.dumps(record), encoding="utf-8")
    chart(record).savefig(args.output / "optimizers.png")
    print(f"\n{tables(record)}")


if __name__ == "__main__":
    main()
