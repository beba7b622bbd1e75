"""benchmarks/optimizers.py runs. It sets the process's thread counts, so it gets its own."""

import json
import sys

from tests.processes import CHECKOUT, output_of


def test_each_optimizer_is_tuned_and_then_run_on_another_seed(tmp_path):
    arguments = "--steps=2", "--rates", "1e-6", "0.01", "--seeds=1", f"--output={tmp_path}"
    printed = output_of(sys.executable, "-m", "benchmarks.optimizers", *arguments, cwd=CHECKOUT)
    results = json.loads((tmp_path / "optimizers.json").read_text(encoding="utf-8"))["results"]
    assert list(results) == ["AdamW", "MuonAdamW", "SOAP", "AdamWScheduleFree"]
    assert printed.count("0.01 (the grid's edge)") == 4
    for result in results.values():
        ((*_, (steps, loss, _, _)),) = result["curves"]
        untrained, tuned = result["sweep"]
        assert steps == 2 and tuned != loss < untrained
    assert (tmp_path / "optimizers.png").read_bytes().startswith(b"\x89PNG")
