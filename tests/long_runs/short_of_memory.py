"""Step under a limit on memory that rises until the step fits, and check each refusal.

Run as `python -m tests.long_runs.short_of_memory`: the limit holds for the whole process.
"""

import resource
from pathlib import Path

import numpy as np

import optimcore as oc

SIZE = 9_000_000  # Past the size from which malloc always maps, and so unmaps, its blocks.


def read_only():
    array = np.zeros(SIZE, np.float32)
    array.flags.writeable = False
    return array


def attempt(action, spare_bytes):
    """Return whether `action` fits in that much more memory."""
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    usual = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + spare_bytes, usual[1]))
    try:
        action()
    except MemoryError:
        return False
    finally:
        resource.setrlimit(resource.RLIMIT_AS, usual)
    return True


def check(fused):
    gradient = np.ones(SIZE, np.float32)
    params = [oc.Param(np.zeros(SIZE, np.float32), gradient), oc.Param(read_only(), gradient)]
    opt = oc.SGD(params, 1.0, momentum=1.0, fused=fused)
    opt.step()
    params[1].data.flags.writeable = False
    refusals = 0
    while not attempt(opt.step, (2 * refusals + 1) * SIZE):
        refusals += 1
        assert opt.steps == 1
        for param in params:
            assert (param.data == -1).all() and (opt.state[param]["momentum_buffer"] == 1).all()
    assert refusals and all((param.data == -3).all() for param in params)
    assert opt.step_info().fused == fused


if __name__ == "__main__":
    check(fused=True)
    check(fused=False)
    print("whole")
