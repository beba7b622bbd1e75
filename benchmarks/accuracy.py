"""How closely `state_dtype` follows float32: on synthetic gradients, and in training."""

import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import optimcore as oc
from benchmarks import timing
from benchmarks.measurement import Measurement

SIZE, STEPS, COMPARED = 4096, 1000, 200
REGIMES = ("even", "spread", "drop", "rare", "tiny", "rare, b2 = 0.95")
MOST_ERROR = {"int8": 0.2, "bfloat16": 0.06}
MOST_GROWTH = 3
CHAR_GPT = Path(__file__).parents[1] / "examples" / "char_gpt.py"


def gradients(regime: str) -> np.ndarray:
    """A row of zero-mean noise for each step. Each element has its own, log-normal, scale."""
    rng = np.random.default_rng(0)
    grads = rng.standard_normal((STEPS, SIZE), np.float32)
    grads *= rng.lognormal(sigma=2 if regime == "spread" else 0.5, size=SIZE)
    if regime == "drop":
        grads[STEPS // 4 :, ::2] *= 0.1
    elif regime.startswith("rare"):
        grads[:, ::2] *= rng.random((STEPS, SIZE // 2)) < 0.01
    elif regime == "tiny":
        grads *= 1e-8
    return grads


def updates(grads: np.ndarray, b2: float, state_dtype: str | None) -> np.ndarray:
    w, seen = np.zeros(SIZE, np.float32), np.empty_like(grads)
    opt = oc.Adam(w, lr=1.0, betas=(0.9, b2), state_dtype=state_dtype)
    for grad, update in zip(grads, seen, strict=True):
        opt.step(grad)
        update[:], w[:] = w, 0
    return seen


def departures(regime: str) -> dict[str, tuple[float, float]]:
    """For each dtype: the last steps' relative RMS error, and its largest step over float32's."""
    grads, b2 = gradients(regime), 0.95 if regime.endswith("0.95") else 0.999
    exact = updates(grads, b2, None)

    def departure(coded: np.ndarray) -> tuple[float, float]:
        error = np.linalg.norm((coded - exact)[-COMPARED:]) / np.linalg.norm(exact[-COMPARED:])
        return float(error), float(abs(coded).max() / abs(exact).max())

    return {dtype: departure(updates(grads, b2, dtype)) for dtype in MOST_ERROR}


def adams_updates(effort):
    for regime in REGIMES:
        for dtype, (error, growth) in departures(regime).items():
            case = f"Adam's updates with {dtype} state, {regime}"
            detail = f"the largest step is {growth:.2f} times float32's"
            yield Measurement(case, detail, 100 * error, "% error", at_most=100 * MOST_ERROR[dtype])


def final_loss(steps: int, seed: int, state_dtype: str | None) -> float:
    command = [sys.executable, str(CHAR_GPT), f"--steps={steps}", f"--seed={seed}"]
    command += [f"--state-dtype={state_dtype}"] if state_dtype else []
    with tempfile.TemporaryDirectory() as folder:
        command.append(f"--checkpoint={Path(folder, 'run.safetensors')}")
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return float(re.findall(r"training loss: (\S+)", output)[0])


def final_losses(effort):
    steps, seeds = (100, 1) if effort is timing.QUICK else (1000, 3)
    losses = {
        dtype: [final_loss(steps, seed, dtype) for seed in range(seeds)]
        for dtype in (None, *MOST_ERROR)
    }
    exact = losses.pop(None)
    for dtype, own in losses.items():
        case = f"char_gpt.py with {dtype} state, {steps} updates"
        ratio = statistics.mean(own) / statistics.mean(exact)
        yield Measurement(case, f"{own}; float32 {exact}", ratio, "x the loss", at_most=1.01)
