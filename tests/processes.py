"""For tests that need a process of their own."""

import os
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent


def output_of(*command, cwd, env=None):
    """Run `command`, which must succeed, and return what it printed."""
    done = subprocess.run(
        [str(part) for part in command], cwd=cwd, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, f"exit status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def on_ranks(ranks, *arguments, cwd=CHECKOUT, env=None, seconds=600):
    """Run Python with these arguments under mpiexec, which ends the job after `seconds`."""
    environment = {**(env or os.environ), "MPIEXEC_TIMEOUT": str(seconds)}
    # There may be more ranks than cores, so none may spin while it waits.
    environment |= {"MPIR_CVAR_CH4_PROGRESS_THROTTLE": "1", "OMP_NUM_THREADS": "1"}
    environment["MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT"] = "8"  # Polls between sleeps.
    mpiexec = Path(sys.executable).with_name("mpiexec")
    return output_of(mpiexec, "-n", ranks, sys.executable, *arguments, cwd=cwd, env=environment)
