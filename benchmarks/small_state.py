"""AdamW with its moments in 8 or 16 bits, beside PyTorch's fused float32 step."""

import functools

import optimcore as oc
from benchmarks import timing
from benchmarks.contestants import ADAMW, Optimcore, PyTorch
from benchmarks.measurement import Measurement, speed_up
from benchmarks.workloads import WORKLOADS

TARGETS = {"int8": (1.0, 2.1), "bfloat16": (1.15, 4.01)}
"""The least ratio, and the most bytes of state an element. Small tensors keep float32."""


def speed(effort):
    name = "gpt-11m" if effort is timing.QUICK else "gpt-124m"
    given = WORKLOADS[name].weights(), WORKLOADS[name].gradient_sets()
    elements = sum(w.size for w in given[0])
    for dtype, (ratio, most) in TARGETS.items():
        ours = Optimcore(*given, make=functools.partial(oc.AdamW, **ADAMW, state_dtype=dtype))
        peer = PyTorch(*given)
        for contestant in (ours, peer):
            timing.check_same_weights([contestant])
        timing.check_near_weights(given[0], ours, peer)
        case = f"AdamW with {dtype} state, {name}"
        yield speed_up(case, ours, [peer], effort, at_least=ratio, same_weights=False)
        size = ours.optimizer.step_info().state_bytes
        yield Measurement(
            case, f"{size / 1e6:.0f} MB", size / elements, " B an element", at_most=most
        )
        del ours, peer
