"""The options in pairs, and each with the rules that do the most."""

import itertools

import pytest

from tests.long_runs.pairs import FEATURES, RULES, Run, assert_composes, joined

EXCLUSIVE = [{"int8", "bfloat16 state"}, {"bfloat16 weights", "stochastic_rounding"}]
REFUSED = [{"lazy", "int8"}, {"lazy", "weighted window"}, {"AdamWScheduleFree", "average_decay"}]
CASES = [
    *(("AdamW", *pair) for pair in itertools.combinations(FEATURES, 2) if {*pair} not in EXCLUSIVE),
    *((rule, name) for rule in RULES if rule != "AdamW" for name in FEATURES),
]


@pytest.mark.parametrize("case", CASES, ids=" + ".join)
def test_a_pair_works_or_the_constructor_refuses_it(case, tmp_path):
    rule, *names = case
    if any(pair <= {*case} for pair in REFUSED):
        with pytest.raises(ValueError, match=r"lazy|average_decay"):
            Run(rule, joined(names))
    else:
        assert_composes(rule, joined(names), tmp_path / "run.safetensors")
