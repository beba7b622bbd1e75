"""What a save may replace and clear away, and what it refuses to hold in part."""

import os
import sys

import numpy as np
import pytest

import optimcore as oc
from tests.processes import CHECKOUT, output_of


@pytest.fixture
def optimizer():
    return oc.Adam(np.ones(2))


def test_a_read_only_file_stays(path, optimizer):
    oc.save(path, optimizer, "kept")
    path.chmod(0o444)
    with pytest.raises(ValueError, match="read-only"):
        oc.save(path, optimizer, "new")
    assert oc.load(path, optimizer) == "kept"


@pytest.mark.parametrize("name", ["missing/", "missing/."])
def test_the_name_of_a_directory_is_refused(name, tmp_path, optimizer):
    with pytest.raises(ValueError, match="names a directory"):
        oc.save(f"{tmp_path}/{name}", optimizer)
    assert not list(tmp_path.iterdir())


def test_a_save_clears_what_killed_ones_left_and_nothing_else(tmp_path, optimizer):
    script = """
import os, sys, numpy as np, optimcore as oc
os.fsync = lambda file: os._exit(0)
oc.save(sys.argv[1], oc.Adam(np.ones(2)))
"""
    output_of(sys.executable, "-c", script, tmp_path / "step-1", cwd=CHECKOUT)
    assert len(list(tmp_path.glob(".step-1.*.partial"))) == 1
    foreign = tmp_path / ".film.0123abcd.partial"
    foreign.write_text("another program's download")
    oc.save(tmp_path / "step-2", optimizer)
    assert set(tmp_path.iterdir()) == {foreign, tmp_path / "step-2"}


def test_a_save_leaves_one_that_is_under_way(path, optimizer, monkeypatch):
    def save_first(*names):
        monkeypatch.undo()
        oc.save(path, oc.Adam(np.ones(2)), "overtaking")
        os.replace(*names)

    monkeypatch.setattr(os, "replace", save_first)
    oc.save(path, optimizer, "slow")
    assert oc.load(path, optimizer) == "slow"


@pytest.mark.parametrize(
    "array", [np.ma.array([1.0, 2.0], mask=[0, 1]), np.ma.masked, np.eye(2).view(np.matrix)]
)
def test_an_array_that_is_more_than_its_numbers_is_refused(array, path, optimizer):
    with pytest.raises(TypeError, match=r"extra/seen/0 .* plain array"):
        oc.save(path, optimizer, {"seen": [array]})
    assert not path.exists()
