"""AdamW on MPI ranks, beside a hand-written loop of one Allreduce a tensor.

For another number of ranks, or several machines: mpiexec -n 8 python -m benchmarks.ranks
Its arguments are the number of rounds, and then any workloads.
"""

import ctypes
import dataclasses
import gc
import itertools
import json
import mmap
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import optimcore as oc
from benchmarks import timing
from benchmarks.measurement import Measurement
from benchmarks.text import duration
from benchmarks.workloads import WORKLOADS, Workload

WAYS = ("hand-written", "comm", "shard")


def on_two_ranks(effort: timing.Effort) -> Iterator[Measurement]:
    """Run this file under mpiexec, and pass on what it measured."""
    mpiexec = Path(sys.executable).with_name("mpiexec")
    command = [
        mpiexec,
        "-n",
        "2",
        sys.executable,
        "-m",
        "mpi4py",
        "-m",
        __name__,
        str(effort.rounds),
    ]
    done = subprocess.run(
        command, check=True, stdout=subprocess.PIPE, cwd=Path(__file__).parents[1]
    )
    yield from (Measurement(**json.loads(line)) for line in done.stdout.splitlines())


def resident_bytes() -> int:
    """Linux only. Memory that was freed is given back first, or its reuse would go unseen."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


class Rank:
    """One way of taking a step, on this rank."""

    def __init__(self, name: str, workload: Workload, comm) -> None:
        self.name, self._comm, self._weights = name, comm, workload.weights()
        sets = [[g * (1 + comm.rank * g) for g in grads] for grads in workload.gradient_sets()]
        self._sets = itertools.cycle(sets)
        options = {} if name == "hand-written" else {"comm": comm, "shard": name == "shard"}
        self.next_gradients()
        before = resident_bytes()
        self._optimizer = oc.AdamW(self._weights, lr=1e-3, check_finite=False, **options)
        self.step()
        self.bytes_held = resident_bytes() - before
        self.state_bytes = sum(
            getattr(leaf, "nbytes", 0)
            for own in self._optimizer.state.values()
            for leaf in own.values()
        )

    def next_gradients(self) -> None:
        self._gradients = next(self._sets)

    def step(self) -> None:
        if self.name == "hand-written":
            from mpi4py import MPI

            comm, size = self._comm, self._comm.size
            for gradient in self._gradients:
                comm.Allreduce(MPI.IN_PLACE, gradient)
                gradient /= size
        self._optimizer.step(self._gradients)

    def weights(self) -> list[np.ndarray]:
        return self._weights

    def seconds(self, steps: int) -> float:
        """The median step, each timed until the last rank has finished it."""
        times = []
        for _ in range(steps):
            self.next_gradients()
            self._comm.Barrier()
            start = time.perf_counter()
            self.step()
            self._comm.Barrier()
            times.append(time.perf_counter() - start)
        return statistics.median(times)


def measure(workload: Workload, comm, rounds: int) -> Iterator[Measurement]:
    # Compiling is left out of the memory figures, and every way gets the same threads.
    for name in WAYS:
        Rank(name, workload, comm)
    ways = [Rank(name, workload, comm) for name in WAYS]
    timing.check_same_weights(ways)
    turns = [[way.seconds(steps=11) for way in ways] for _ in range(rounds)]
    by_hand, *ours = map(statistics.median, zip(*turns, strict=True))
    for way, seconds in zip(ways[1:], ours, strict=True):
        detail = f"{duration(seconds)}; hand-written {duration(by_hand)}"
        case = f"{comm.size} ranks, {way.name}, {workload.name}"
        yield Measurement(case, detail, by_hand / seconds, "x faster", at_least=1)
    for way in ways:
        case = f"memory a rank, {way.name}, {workload.name}"
        held, state = (max(comm.allgather(x)) / 1e6 for x in (way.bytes_held, way.state_bytes))
        yield Measurement(case, f"of which state {state:.1f} MB", held, " MB")


def main() -> None:
    from mpi4py import MPI

    comm, rounds = MPI.COMM_WORLD, int(sys.argv[1]) if sys.argv[1:] else timing.FULL.rounds
    for name in sys.argv[2:] or ("many", "gpt-11m"):
        for measurement in measure(WORKLOADS[name], comm, rounds):
            if comm.rank == 0:
                print(json.dumps(dataclasses.asdict(measurement)), flush=True)


if __name__ == "__main__":
    main()
