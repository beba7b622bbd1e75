"""Time optimcore's AdamW step on a GPU, beside fused PyTorch and the textbook CuPy loop."""

import argparse
import dataclasses
import functools
import gc
import platform
import statistics
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import optimcore as oc
from benchmarks import timing
from benchmarks.contestants import (
    ADAMW,
    CheckingPyTorch,
    Contestant,
    Default,
    NumPyLoop,
    Optimcore,
    PyTorch,
)
from benchmarks.text import duration, installed_version, table
from benchmarks.workloads import WORKLOADS, Workload


class Case(NamedTuple):
    """A row of the report. The peers' state is float32 in all of them."""

    workload: str
    target_ratio: float
    state_dtype: str | None = None


CASES = {
    "gpt-124m": Case("gpt-124m", 1.0),
    "gpt-124m-clipped": Case("gpt-124m-clipped", 1.3),
    "gpt-124m-8-bit-state": Case("gpt-124m", 1.4, "int8"),
    "many": Case("many", 2),
}


# A GPU has no spinning workers to wait for, and lowers its clock when it idles.
EFFORT = dataclasses.replace(timing.FULL, settle_seconds=0)

Seconds = dict[str, dict[str, float]]
"""By clock and then by contestant, the median time of a step."""


class CuPyLoop(NumPyLoop):
    name = "CuPy loop"


def load_cupy():
    """Return CuPy, or exit if it cannot reach a GPU."""
    try:
        import cupy

        cupy.zeros(1).get()  # The import succeeds without a GPU.
    except (ImportError, RuntimeError) as error:
        sys.exit(f"This benchmark needs CuPy and an NVIDIA GPU; see docs/gpu.md.\n{error}")
    return cupy


def why_pytorch_cannot_run() -> str | None:
    try:
        import torch
    except ImportError as error:
        return f"PyTorch did not import ({error})"
    return None if torch.cuda.is_available() else f"PyTorch {torch.__version__} has no CUDA here"


# Both libraries use CUDA's default stream, so CuPy's events also enclose PyTorch's work.
def by_events(cp, step: Callable[[], None]) -> float:
    start, end = cp.cuda.Event(), cp.cuda.Event()
    cp.cuda.runtime.deviceSynchronize()
    start.record()
    step()
    end.record()
    end.synchronize()
    return cp.cuda.get_elapsed_time(start, end) / 1e3


def by_wall_clock(cp, step: Callable[[], None]) -> float:
    wait = cp.cuda.runtime.deviceSynchronize

    def finished_step() -> None:
        step()
        wait()

    wait()
    return timing.wall_clock(finished_step)


CLOCKS = {"CUDA events": by_events, "wall clock": by_wall_clock}


def make_contestants(
    cp, workload: Workload, with_pytorch: bool, state_dtype: str | None = None
) -> list[Contestant]:
    arguments = workload.weights(), workload.gradient_sets(), workload.clip_norm
    make = functools.partial(oc.AdamW, **ADAMW, state_dtype=state_dtype)
    contestants = [
        Optimcore(*arguments, xp=cp, make=make),
        CuPyLoop(*arguments, xp=cp),
        Default(*arguments, xp=cp, make=make),
    ]
    peers = (PyTorch, CheckingPyTorch) if with_pytorch else ()
    return [*contestants, *(peer(*arguments, device="cuda") for peer in peers)]


def check_near_weights(contestants: list[Contestant], workload: Workload) -> None:
    """Codes round the moments, so ours must equal one another, and be near the peers'."""
    ours = [x for x in contestants if isinstance(x, Optimcore)]
    peers = [x for x in contestants if x not in ours]
    timing.check_same_weights(ours)
    timing.check_same_weights(peers)
    timing.check_near_weights(workload.weights(), ours[0], peers[0])


def measure(cp, case: Case, effort: timing.Effort, with_pytorch: bool) -> Seconds:
    workload = WORKLOADS[case.workload]
    contestants = make_contestants(cp, workload, with_pytorch, case.state_dtype)
    if case.state_dtype:
        check_near_weights(contestants, workload)
    else:
        timing.check_same_weights(contestants)
    seconds = {}
    for clock, stopwatch in CLOCKS.items():
        rounds = timing.time_in_rounds(contestants, effort, functools.partial(stopwatch, cp))
        seconds[clock] = {name: statistics.median(times) for name, times in rounds.items()}
    return seconds


def time_table(results: dict[str, Seconds]) -> str:
    columns = CuPyLoop.name, PyTorch.name, CheckingPyTorch.name, Default.name, Optimcore.name
    rows = []
    for workload, by_clock in results.items():
        target = CASES[workload].target_ratio
        for clock, seconds in by_clock.items():
            peers = (time for name, time in seconds.items() if not name.startswith("optimcore"))
            ratio = min(peers) / seconds[Optimcore.name]
            met = "unknown" if PyTorch.name not in seconds else "yes" if ratio >= target else "no"
            times = (duration(seconds[name]) if name in seconds else "not run" for name in columns)
            rows.append([workload, clock, *times, f"{ratio:.2f}", f"{target:g}", met])
    return table(["Workload", "Clock", *columns, "Ratio", "Target", "Met"], rows)


def describe_machine(cp) -> str:
    card = cp.cuda.runtime.getDeviceProperties(cp.cuda.Device().id)["name"].decode()
    versions = (f"{name} {installed_version(name)}" for name in ("optimcore", "numpy"))
    text = (
        f"{card}. Python {platform.python_version()}, {', '.join(versions)}, cupy {cp.__version__}"
    )
    torch = sys.modules.get("torch")
    return f"{text}, torch {torch.__version__}." if torch else f"{text}."


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    choices = ", ".join(CASES)
    parser.add_argument(
        "workloads", nargs="*", metavar="workload", help=f"any of {choices} (default: all)"
    )
    parser.add_argument("--quick", action="store_true", help="fewer and shorter rounds")
    arguments = parser.parse_args(argv)
    for name in arguments.workloads:
        if name not in CASES:
            parser.error(f"no workload is called {name!r}; choose from {choices}")

    # PyTorch goes first, to load the CUDA libraries that it was built with.
    obstacle = why_pytorch_cannot_run()
    cp = load_cupy()
    machine = describe_machine(cp)
    effort = timing.QUICK if arguments.quick else EFFORT
    results = {}
    for name in arguments.workloads or CASES:
        print(f"Timing {name}", file=sys.stderr, flush=True)
        results[name] = measure(cp, CASES[name], effort, with_pytorch=obstacle is None)
        gc.collect()
        cp.get_default_memory_pool().free_all_blocks()

    print(
        f"One float32 AdamW step on an idle GPU, as the median of {effort.rounds} alternating "
        "rounds. The ratio is the fastest peer's time over optimcore's with check_finite=False.",
        time_table(results),
        machine,
        sep="\n\n",
    )
    if obstacle:
        print(f"\n{obstacle}, so it was not timed. The targets cannot be judged without it.")


if __name__ == "__main__":
    main()
