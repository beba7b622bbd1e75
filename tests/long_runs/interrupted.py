"""Train under a hail of real SIGINTs, and check after each that no step was torn.

Run as `python -m tests.long_runs.interrupted`, away from pytest, which has its own use for Ctrl-C.
"""

import os
import random
import signal
import threading
import time

import numpy as np

import optimcore as oc

SIZE = 20_000
LAYOUTS = {
    "contiguous": lambda: np.zeros(SIZE, np.float32),
    "sliced": lambda: np.zeros(2 * SIZE, np.float32)[::2],
    "byte-swapped": lambda: np.zeros(SIZE, np.dtype(np.float32).newbyteorder()),
    "16-bit": lambda: np.zeros(SIZE, np.float16),
}


class CtrlC:
    """Sends the signal a random moment after it is armed, from a thread, as a terminal would."""

    def __init__(self):
        self.armed = threading.Semaphore(0)
        threading.Thread(target=self.press, daemon=True).start()

    def press(self):
        while self.armed.acquire():
            time.sleep(random.uniform(0, 0.002))
            os.kill(os.getpid(), signal.SIGINT)


def check(ctrl_c, layout, **options):
    def make():
        params = [LAYOUTS[layout]() for _ in range(3)]
        return params, oc.Adam(params, average_decay=0.5, clip_norm=1.0, **options)

    (params, opt), (expected, calm) = make(), make()
    grads = [np.ones(SIZE, np.float32)] * 3
    for each in (opt, calm) * 2:
        each.step(grads)
    # The writes are a small part of an eager step, so it takes more tries to land among them.
    for _ in range(30 if options["fused"] else 150):
        try:
            ctrl_c.armed.release()
            while True:
                opt.step(grads)
        except KeyboardInterrupt:
            pass
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        while position(calm) < position(opt):
            calm.step(grads)
        np.testing.assert_array_equal(params, expected)
        for ours, theirs in zip(
            *(oc.tree.leaves(o.state_dict()) for o in (opt, calm)), strict=True
        ):
            assert np.array_equal(ours, theirs)


def position(optimizer):
    return optimizer.steps, optimizer.state_dict()["optimizer"]["pending"]


if __name__ == "__main__":
    # A shell starts its background jobs with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    ctrl_c = CtrlC()
    check(ctrl_c, "contiguous", fused=False, update_every=2)
    check(ctrl_c, "contiguous", fused=True)
    check(ctrl_c, "16-bit", fused=True, update_every=2, loss_scale="dynamic")
    check(ctrl_c, "sliced", fused=True)
    check(ctrl_c, "byte-swapped", fused=True, update_every=2)
    print("whole")
