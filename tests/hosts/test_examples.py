"""Each framework's example trains."""

import re
import runpy

import numpy as np
import pytest

from tests.hosts import dezero_run  # noqa: F401 (imports DeZero without CuPy)
from tests.processes import CHECKOUT


@pytest.mark.parametrize(
    "script", sorted(CHECKOUT.glob("examples/hosts/*.py")), ids=lambda path: path.stem
)
def test_the_loss_falls(script, capsys, monkeypatch):
    monkeypatch.setattr(np, "int", int, raising=False)  # So that an example's own is undone.
    runpy.run_path(str(script), run_name="__main__")
    first, last = re.fullmatch(r"loss: (\S+) -> (\S+)\n", capsys.readouterr().out).groups()
    assert float(last) < float(first) / 10
