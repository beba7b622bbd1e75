"""Open what `record` stored, and check that it goes on as it did in the release that stored it."""

import lzma
import pickle
import tempfile
from pathlib import Path

import numpy as np
import optree
import pytest

import optimcore as oc
from tests.checkpoints.version_1 import runs
from tests.checkpoints.version_1.draws import old_draws

ARCHIVE = pickle.loads(lzma.decompress(Path(__file__).with_name("archive.xz").read_bytes()))

# Later steps may run on another processor than they were recorded on.
ROUNDING = {"float16": 1e-3, "bfloat16": 1e-2, "float32": 1e-5}


def assert_holds(actual, expected, rounding=0.0, path=""):
    """Dicts may have gained keys. With `rounding`, narrow floats get their own, coarser one."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{path}/{key} is missing"
            assert_holds(actual[key], value, rounding, f"{path}/{key}")
    elif isinstance(expected, list):
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_holds(*pair, rounding, f"{path}/{index}")
    elif isinstance(expected, np.ndarray | np.generic | float):
        actual, expected = np.asarray(actual), np.asarray(expected)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), path
        tolerance = rounding and ROUNDING.get(expected.dtype.name, rounding)
        pair = (x.astype(float) if x.dtype.name == "bfloat16" else x for x in (actual, expected))
        np.testing.assert_allclose(*pair, rtol=tolerance, atol=tolerance, err_msg=path)
    else:
        assert actual == expected, path


def without_average(seen):
    if not isinstance(seen, dict):
        return seen
    return {
        key: without_average(x) for key, x in seen.items() if not str(key).startswith("average")
    }


@old_draws()
def assert_resumes(name, run, stored, began_in_that_release=True):
    """Only a run that took a step in that release goes on with its uncorrected average."""
    expected = stored["after"]
    if not (began_in_that_release and runs.RUNS[name].before):
        expected = without_average(expected)
    runs.RUNS[name].advance(run, runs.AFTER)
    assert_holds(runs.observe(run), expected, rounding=1e-10)


def made_again(name, stored):
    """Return the run as its program would make it, with what no saved state holds assigned."""
    spec = runs.RUNS[name]
    run = spec.make()
    if "slots" in stored["before"]:
        run["optimizer"].build(list(run["params"].values())[:2])
    if spec.change:
        spec.change(run)
    if name == "subclass":
        run["optimizer"]._calls = len(spec.before)
    return run


def load_state_dict(run, state_dict, seen):
    params, structure = optree.tree_flatten(run["params"])
    for param, value in zip(params, structure.flatten_up_to(seen["weights"]), strict=True):
        if isinstance(param, np.ndarray):
            param[...] = value
        elif value is not None:
            param.data = value.copy() if isinstance(param.data, np.ndarray) else value.item()
    run["optimizer"].load_state_dict(state_dict)
    if "scheduler" in run:
        run["scheduler"].load_state_dict(seen["scheduler"])


def from_state_dict(name, stored):
    run = made_again(name, stored)
    load_state_dict(run, stored["state_dict"], stored["before"])
    assert_resumes(name, run, stored)


def from_checkpoint(name, stored):
    run = made_again(name, stored)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "run").write_bytes(stored["checkpoint"])
        oc.load(Path(folder, "run"), run["optimizer"])
    assert_resumes(name, run, stored)


def from_pickle(name, stored):
    from_unpickled(name, pickle.loads(stored["pickle"]))


def from_unpickled(name, run):
    stored = ARCHIVE["runs"][name]
    assert_holds(runs.observe(run), stored["before"])
    if runs.RUNS[name].has_bytecode:
        with pytest.raises(ValueError, match="load_state_dict"):
            runs.RUNS[name].advance(run, runs.AFTER)
        assert_holds(runs.observe(run), stored["before"])
        state_dict, run = run["optimizer"].state_dict(), made_again(name, stored)
        load_state_dict(run, state_dict, stored["before"])
    assert_resumes(name, run, stored)


READERS = {"pickle": from_pickle, "state_dict": from_state_dict, "checkpoint": from_checkpoint}
