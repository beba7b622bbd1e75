"""Files of format version 1 go on loading, and go on to the same results."""

import json

import numpy as np
import pytest

import optimcore as oc
from tests.checkpoints.version_1 import record
from tests.rules import problem


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(("name", "dtype"), [("class", "float32"), ("chain", "float64")])
def test_the_run_continues(name, dtype, fused):
    params, optimizer, scheduler = record.RUNS[name](0.0, fused)
    np.testing.assert_equal(oc.load(record.FOLDER / f"{name}.safetensors", optimizer), record.EXTRA)
    record.train(params, optimizer, scheduler, range(record.PAUSE, record.END))
    expected = json.loads((record.FOLDER / "outcomes.json").read_text())[name]
    problem.assert_close(record.outcome(params, optimizer), expected, dtype)


def test_no_rule_has_renamed_its_state():
    """Reordering the chain inside a rule, or renaming a field, would orphan users' files."""
    recorded = set((record.FOLDER / "names.txt").read_text().splitlines())
    assert recorded
    assert recorded - record.stored_names() == set()
