"""The examples run, and draw their pictures."""

import re
import sys

from tests.processes import CHECKOUT, output_of


def test_digits(tmp_path):
    # As an error, the warning of a fall back to eager code would end the run.
    output = output_of(
        sys.executable,
        "-W",
        "error::UserWarning",
        "-W",
        "error::RuntimeWarning",
        CHECKOUT / "examples/digits.py",
        cwd=tmp_path,
    )

    accuracy = re.fullmatch(r"test accuracy: (\d+\.\d)%", output.splitlines()[-1])
    assert accuracy, output
    assert float(accuracy[1]) >= 96
    assert "Time saved" in output
    assert (tmp_path / "digits.png").read_bytes().startswith(b"\x89PNG")


def test_paths_and_schedules(tmp_path):
    script = CHECKOUT / "examples/paths_and_schedules.py"
    warnings = ["-W", "error::UserWarning", "-W", "error::RuntimeWarning"]
    output = output_of(sys.executable, *warnings, script, cwd=tmp_path)

    losses = [float(loss) for loss in re.findall(r"-> (\S+)", output)]
    assert len(losses) == 5, output
    assert all(loss < 0.5 for loss in losses), output
    assert (tmp_path / "paths_and_schedules.png").read_bytes().startswith(b"\x89PNG")
