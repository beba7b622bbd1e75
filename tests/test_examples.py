"""The examples run, draw their pictures, and resume."""

import math
import re
import signal
import subprocess
import sys
from collections import Counter
from pydoc_data.topics import topics

from safetensors.numpy import load_file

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


def char_gpt(*arguments):
    warnings = ["-W", "error::UserWarning", "-W", "error::RuntimeWarning"]
    return [sys.executable, *warnings, CHECKOUT / "examples/char_gpt.py", *arguments]


def interrupted(command, cwd, at):
    """Send SIGINT once `at` shows in the progress bar, and return what the process printed."""
    # The rest of the bar does not fit in so small a pipe, so the run cannot end before the signal.
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "pipesize": 4096, "bufsize": 0}
    with subprocess.Popen(command, cwd=cwd, **pipes) as process:
        try:
            bar = b""
            while at not in bar and (byte := process.stderr.read(1)):
                bar += byte
            process.send_signal(signal.SIGINT)
            output, rest = process.communicate(timeout=120)
        finally:
            process.kill()
    assert process.returncode == 130, (bar + rest).decode()
    return output.decode()


def test_char_gpt_resumes_bit_for_bit_after_ctrl_c(tmp_path):
    whole = output_of(*char_gpt("--steps=60", "--checkpoint=whole"), cwd=tmp_path)
    # No model that ignores the context gets below the entropy of the characters.
    counts = Counter("".join(topics.values()))
    entropy = -sum(n * math.log(n / counts.total()) for n in counts.values()) / counts.total()
    assert float(re.match(r"training loss: (\S+)", whole)[1]) < entropy
    assert len(whole.partition("\n\n")[2]) > 300

    command = char_gpt("--steps=60", "--checkpoint=parts")
    stopped = interrupted(command, tmp_path, at=b" 5/60")
    assert 10 <= int(re.search(r"after (\d+) batches", stopped)[1]) < 120

    other = subprocess.run(
        [*command, "--resume", "--steps=61"], cwd=tmp_path, capture_output=True, text=True
    )
    assert other.returncode == 2
    assert "began with --steps 60" in other.stderr

    resumed = subprocess.run([*command, "--resume"], cwd=tmp_path, capture_output=True, text=True)
    assert resumed.stdout == whole, resumed.stderr
    assert " 1/60" not in resumed.stderr  # Starting again would reach the same weights too.
    expected, found = load_file(tmp_path / "whole"), load_file(tmp_path / "parts")
    assert found.keys() == expected.keys()
    assert any(name.startswith("params/") for name in expected)
    assert [name for name in expected if found[name].tobytes() != expected[name].tobytes()] == []
