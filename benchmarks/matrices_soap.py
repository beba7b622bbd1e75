"""SOAP beside pytorch-optimizer's, over one whole period of steps with its refresh."""

import time

import pytorch_optimizer

import optimcore as oc
from benchmarks import timing
from benchmarks.contestants import Optimcore, PyTorch
from benchmarks.measurement import Measurement
from benchmarks.text import duration
from benchmarks.workloads import WORKLOADS

PERIOD = 10


def seconds_of_step(contestant, effort):
    contestant.next_gradients()
    time.sleep(effort.settle_seconds)
    return timing.wall_clock(contestant.step)


def against_pytorch_optimizer(effort):
    """The weights are not compared, as the peer's first basis of a long side is arbitrary."""
    given = WORKLOADS["gpt-11m"].weights(), WORKLOADS["gpt-11m"].gradient_sets()
    both = Optimcore(*given, make=oc.SOAP), PyTorch(*given, make=pytorch_optimizer.SOAP)
    # They take turns step by step. The first step only finds the bases, and compiles.
    _, *steps = ([seconds_of_step(x, effort) for x in both] for _ in range(1 + PERIOD))
    own, peer = (sum(seconds) / PERIOD for seconds in zip(*steps, strict=True))
    detail = f"{duration(own)}; pytorch-optimizer {duration(peer)}"
    case = "SOAP, gpt-11m, refreshes included"
    yield Measurement(case, detail, peer / own, "x faster", at_least=1.2)
