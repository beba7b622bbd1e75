"""Many options at once, so that few kernels cover their pairs on a device."""

import pytest

from tests.cupy_suite.device import cp
from tests.long_runs.pairs import RULES, assert_composes, joined

SHARED = ["clip_norm", "loss_scale", "overrides", "frozen", "record_norms"]
CASES = [
    *((rule, "weighted window", "int8", "stochastic_rounding") for rule in RULES),
    ("AdamW", "lazy", "bfloat16 state", "bfloat16 weights", "clip_value", "average_decay"),
    ("AdamW", "sparse", "int8", "unchecked", "average_decay"),
]


@pytest.mark.parametrize("case", CASES, ids=" + ".join)
def test_options_compose(case, tmp_path):
    rule, *names = case
    feature, path = joined([*SHARED, *names]), tmp_path / "run.safetensors"
    assert_composes(rule, feature, path, lambda x: cp.asarray(x.copy()))
