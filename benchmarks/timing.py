"""The method: check that all reach the same weights, then time them in alternating rounds."""

import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from benchmarks.contestants import LR, PEERS, Contestant, Default, Optimcore, Stream, Timed
from benchmarks.workloads import Workload

CODED_TOLERANCE = 0.2
"""How far from float32's the steps with coded state may be, as a relative RMS error."""

CHECKED_STEPS = 3
# A step moves a weight by about LR. The libraries differ most in how they round a float32 norm.
WEIGHT_TOLERANCE = 0.02 * LR

Stopwatch = Callable[[Callable[[], None]], float]
"""Takes a step, and returns its seconds."""


@dataclass(frozen=True)
class Effort:
    """How long to measure.

    Attributes:
        rounds: How many turns each contestant gets.
        settle_seconds: The pause before a turn. The idle workers of OpenMP and XLA spin for a
            while, and would take cores from whoever came next.
        warm_seconds: Untimed steps that open a turn, to wake its workers and fill the caches.
        timed_seconds: The timed part of a turn.
        least_steps: The timed steps of a turn, however slow they are.
    """

    rounds: int
    settle_seconds: float
    warm_seconds: float
    timed_seconds: float
    least_steps: int


FULL = Effort(rounds=7, settle_seconds=0.25, warm_seconds=0.1, timed_seconds=0.3, least_steps=3)
QUICK = Effort(rounds=3, settle_seconds=0.05, warm_seconds=0.02, timed_seconds=0.05, least_steps=2)


@dataclass(frozen=True)
class Result:
    """What was measured on one workload.

    Attributes:
        rounds: By contestant, the median seconds a step in each round.
        allocated_bytes: The most that one of optimcore's steps held beyond what it started with.
        stream_bytes_per_second: What the same cores reach in place; for large workloads only.
    """

    workload: Workload
    rounds: dict[str, list[float]]
    allocated_bytes: int
    stream_bytes_per_second: float | None

    @property
    def seconds(self) -> dict[str, float]:
        return {name: statistics.median(rounds) for name, rounds in self.rounds.items()}

    @property
    def fastest_peer(self) -> str:
        return min((peer.name for peer in PEERS), key=self.seconds.__getitem__)

    @property
    def ratio(self) -> float:
        return self.seconds[self.fastest_peer] / self.seconds[Optimcore.name]

    @property
    def default_ratio(self) -> float:
        return self.seconds[self.fastest_peer] / self.seconds[Default.name]

    @property
    def bytes_per_second(self) -> float:
        return self.workload.least_bytes_moved / self.seconds[Optimcore.name]


def measure(workload: Workload, effort: Effort) -> Result:
    contestants = make_contestants(workload)
    check_same_weights(contestants)
    if workload.is_large:
        stream = Stream(workload.elements)
        rounds = time_in_rounds([*contestants, stream], effort)
        stream_rate = stream.bytes_moved / statistics.median(rounds.pop(stream.name))
    else:
        rounds, stream_rate = time_in_rounds(contestants, effort), None
    return Result(workload, rounds, bytes_allocated_by_step(contestants[0]), stream_rate)


def make_contestants(workload: Workload) -> list[Contestant]:
    """Return optimcore, unchecked and by default, and then its peers, all at the same weights."""
    weights, gradient_sets = workload.weights(), workload.gradient_sets()
    return [
        kind(weights, gradient_sets, workload.clip_norm) for kind in (Optimcore, Default, *PEERS)
    ]


def check_same_weights(contestants: Sequence[Contestant]) -> None:
    """Take a few steps with each, which also compiles, and refuse to time unlike work."""
    for contestant in contestants:
        for _ in range(CHECKED_STEPS):
            contestant.next_gradients()
            contestant.step()
    first, *others = contestants
    for other in others:
        for index, (ours, theirs) in enumerate(zip(first.weights(), other.weights(), strict=True)):
            difference = np.max(np.abs(ours - theirs))
            if not difference <= WEIGHT_TOLERANCE:  # NaN fails too.
                raise ValueError(
                    f"{first.name} and {other.name} differ by {difference:.2g} in tensor {index} "
                    f"after {CHECKED_STEPS} steps; at most {WEIGHT_TOLERANCE:.2g} is rounding"
                )


def check_near_weights(start: Iterable[np.ndarray], coded: Contestant, exact: Contestant) -> None:
    """After equal steps, refuse coded state that moved otherwise than float32 did."""
    tensors = zip(start, coded.weights(), exact.weights(), strict=True)
    for index, (first, ours, theirs) in enumerate(tensors):
        error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs - first)
        if not error <= CODED_TOLERANCE:
            raise ValueError(
                f"{coded.name} and {exact.name} differ by {error:.2g} of the distance moved "
                f"in tensor {index}; at most {CODED_TOLERANCE} is rounding"
            )


def wall_clock(step: Callable[[], None]) -> float:
    clock = time.perf_counter
    start = clock()
    step()
    return clock() - start


def time_in_rounds(
    contestants: Sequence[Timed], effort: Effort, stopwatch: Stopwatch = wall_clock
) -> dict[str, list[float]]:
    """Take turns, so that a slow spell of the machine falls on all alike."""
    medians: dict[str, list[float]] = {contestant.name: [] for contestant in contestants}
    for _ in range(effort.rounds):
        for contestant in contestants:
            time.sleep(effort.settle_seconds)
            time_steps(contestant, stopwatch, effort.warm_seconds, least_steps=1)
            seconds = time_steps(contestant, stopwatch, effort.timed_seconds, effort.least_steps)
            medians[contestant.name].append(statistics.median(seconds))
    return medians


def time_steps(
    contestant: Timed, stopwatch: Stopwatch, duration: float, least_steps: int
) -> list[float]:
    clock, step = time.perf_counter, contestant.step
    seconds: list[float] = []
    deadline = clock() + duration
    while len(seconds) < least_steps or clock() < deadline:
        contestant.next_gradients()
        seconds.append(stopwatch(step))
    return seconds


def bytes_allocated_by_step(contestant: Timed) -> int:
    """Return the peak that tracemalloc sees in one step: Python's objects and NumPy's buffers."""
    contestant.next_gradients()
    tracemalloc.start()
    try:
        contestant.step()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    return peak
