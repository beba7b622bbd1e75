"""For tests that need a process of their own."""

import subprocess
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent


def output_of(*command, cwd, env=None):
    """Run `command`, which must succeed, and return what it printed."""
    done = subprocess.run(
        [str(part) for part in command], cwd=cwd, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, f"exit status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done.stdout
