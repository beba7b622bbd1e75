"""The benchmark runs, and measures what it says. Nothing here depends on how fast it is."""

import json
import pkgutil

import numpy as np
import pytest

from benchmarks import contestants, timing
from benchmarks.__main__ import CASES, main, parse_arguments
from benchmarks.workloads import WORKLOADS, Workload


def test_a_quick_run_writes_a_table_json_and_a_chart(tmp_path, capsys):
    main(["tiny", "--quick", "--output", str(tmp_path)])

    table = (tmp_path / "adamw.md").read_text(encoding="utf-8")
    assert "| tiny " in table
    assert table in capsys.readouterr().out
    assert (tmp_path / "adamw.png").read_bytes().startswith(b"\x89PNG")

    record = json.loads((tmp_path / "adamw.json").read_text(encoding="utf-8"))
    assert record["machine"]["versions"]["numpy"] == np.__version__
    (result,) = record["results"]
    peers = result["seconds"]
    ours, default = peers.pop("optimcore, unchecked"), peers.pop("optimcore, default")
    assert set(peers) == {"NumPy loop", "PyTorch", "optax"}
    assert result["ratio"] == pytest.approx(min(peers.values()) / ours)
    assert result["default_ratio"] == pytest.approx(min(peers.values()) / default)


@pytest.mark.parametrize(
    ("name", "tensors", "elements"),
    [
        ("tiny", 2, 650),
        ("mlp", 6, 235_146),
        ("many", 1_000, 256_000),
        ("gpt-11m", 76, 10_770_816),
        ("gpt-124m", 148, 124_439_808),
    ],
)
def test_workloads_have_the_size_of_their_models(name, tensors, elements):
    assert (len(WORKLOADS[name].shapes), WORKLOADS[name].elements) == (tensors, elements)


def test_a_contestant_that_does_not_clip_is_caught():
    clipped = Workload("clipped", WORKLOADS["tiny"].shapes, target_ratio=1, clip_norm=0.1)
    honest = timing.make_contestants(clipped)
    cheat = contestants.NumPyLoop(clipped.weights(), clipped.gradient_sets(), clip_norm=None)
    cheat.name = "the cheat"
    with pytest.raises(ValueError, match="unchecked and the cheat differ"):
        timing.check_same_weights([*honest, cheat])


def test_the_temporaries_of_a_numpy_loop_count_as_allocated():
    mlp = WORKLOADS["mlp"]
    loop = contestants.NumPyLoop(mlp.weights(), mlp.gradient_sets(), clip_norm=None)
    assert timing.bytes_allocated_by_step(loop) > 4 * mlp.elements


def test_quick_mode_leaves_out_the_largest_model_unless_it_is_named():
    assert "gpt-124m" in parse_arguments([]).workloads
    assert "gpt-124m" not in parse_arguments(["--quick"]).workloads
    assert parse_arguments(["--quick", "gpt-124m"]).workloads == ["gpt-124m"]


def test_harder_cases_are_written_with_their_targets(tmp_path):
    main(["new-rate", "--quick", "--output", str(tmp_path)])
    figures = json.loads((tmp_path / "cases.json").read_text(encoding="utf-8"))["figures"]
    assert [figure["at_least"] for figure in figures] == [3, 3]
    assert all(figure["case"] in (tmp_path / "cases.md").read_text() for figure in figures)


@pytest.mark.parametrize("name", CASES)
def test_every_harder_case_exists(name):
    assert callable(pkgutil.resolve_name(f"benchmarks.{CASES[name]}"))
