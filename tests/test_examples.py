"""The demo trains, explains itself and draws its curves."""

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
