"""Train under a hail of real SIGINTs, and check after each that no step was torn.

Run as `python -m tests.long_runs.interrupted`, away from pytest, which has its own use for Ctrl-C.
"""

import os
import signal
import subprocess
import sys

import numpy as np

import optimcore as oc

SIZE = 20_000
LAYOUTS = {
    "contiguous": lambda: np.zeros(SIZE, np.float32),
    "sliced": lambda: np.zeros(2 * SIZE, np.float32)[::2],
    "byte-swapped": lambda: np.zeros(SIZE, np.dtype(np.float32).newbyteorder()),
    "16-bit": lambda: np.zeros(SIZE, np.float16),
}


# A process, as a terminal is. A thread would wait for the GIL through hundreds of steps.
KEYBOARD = """
import os, random, signal, sys, time
program = int(sys.argv[1])
while os.read(0, 1):
    time.sleep(random.uniform(0, 0.004))
    os.kill(program, signal.SIGINT)
"""


def start_keyboard():
    """Return a function that has SIGINT sent a random moment later."""
    command = [sys.executable, "-S", "-c", KEYBOARD, str(os.getpid())]
    keyboard = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0)
    return lambda: keyboard.stdin.write(b"!")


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
            ctrl_c()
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
    ctrl_c = start_keyboard()
    check(ctrl_c, "contiguous", fused=False, update_every=2)
    check(ctrl_c, "contiguous", fused=True)
    check(ctrl_c, "16-bit", fused=True, update_every=2, loss_scale="dynamic")
    check(ctrl_c, "sliced", fused=True)
    check(ctrl_c, "byte-swapped", fused=True, update_every=2)
    print("whole")
