"""What release 0.1.0 stored goes on loading, and goes on to the same results."""

import json
import pickle

import numpy as np
import pytest

import optimcore as oc
from tests.checkpoints.version_1 import record, resume, runs
from tests.checkpoints.version_1.draws import old_draws
from tests.checkpoints.version_1.resume import ARCHIVE, assert_holds
from tests.rules import problem

# Starting MPI is for a process of its own.
STORED = [
    (name, form)
    for name, stored in ARCHIVE["runs"].items()
    for form in resume.READERS
    if form in stored and not name.startswith("mpi/")
]


@pytest.mark.parametrize(("name", "form"), STORED)
def test_an_optimizer_resumes(name, form):
    resume.READERS[form](name, ARCHIVE["runs"][name])


@pytest.mark.parametrize("name", ARCHIVE["states"])
@old_draws()
def test_a_functional_state_resumes(name):
    stored = ARCHIVE["states"][name]
    held = pickle.loads(stored["pickle"])
    assert_holds(runs.plain(held), stored["before"])
    params, _ = runs.advance_state(runs.RULES[name], *held, runs.AFTER)
    rounding = 1e-10
    if "scale_by_muon" in name:
        # Bare Muon magnifies roundings, whose order is not kept. Measure what one ulp grows to.
        nudged = oc.tree.map(lambda x: np.nextafter(x, np.inf), held[0])
        other, _ = runs.advance_state(runs.RULES[name], nudged, held[1], runs.AFTER)
        grown = oc.tree.norm(oc.tree.sub(params, other), ord="inf")
        assert grown < 2e-9
        rounding = max(rounding, 10 * grown)  # A step rounds about ten times in a row.
    assert_holds(runs.plain(params), stored["after"], rounding)


@pytest.mark.parametrize("name", ARCHIVE["schedules"])
def test_a_schedule_gives_its_values(name):
    stored = ARCHIVE["schedules"][name]
    values = list(map(pickle.loads(stored["pickle"]), range(len(stored["values"]))))
    assert_holds(values, stored["values"], rounding=1e-14)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(("name", "dtype"), [("class", "float32"), ("chain", "float64")])
@old_draws()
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
