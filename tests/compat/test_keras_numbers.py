"""Adam, SGD and RMSprop against what tf-keras itself gave. `record_keras.py` made the vectors."""

import json
from pathlib import Path

import numpy as np
import pytest

import optimcore as oc
from optimcore.compat import keras
from tests.compat.keras_cases import CASES, run, values

RECORDED = json.loads(Path(__file__).with_name("keras_vectors.json").read_text())
pytestmark = pytest.mark.filterwarnings("ignore:Gradients do not exist")


def one_by_one(kind):
    class Subclass(kind):
        def _resource_apply_dense(self, grad, var, apply_state=None):
            super()._resource_apply_dense(grad, var, apply_state)

    return Subclass


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("way", ["fused", "eager", "subclass"])
def test_variables_and_weights_are_those_of_keras(case, way):
    (name, arguments, assigned), recorded = CASES[case], RECORDED[case]
    kind = one_by_one(getattr(keras, name)) if way == "subclass" else getattr(keras, name)
    opt, variables = kind(**arguments, fused=way == "fused"), values(0)
    run(opt, variables, assigned)
    assert opt.get_slot_names() == recorded["slots"]
    ours, theirs = variables + opt.get_weights(), recorded["variables"] + recorded["weights"]
    for found, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(found, np.array(expected), rtol=1e-12, atol=1e-15, strict=True)


@pytest.mark.parametrize("case", CASES)
def test_the_config_is_that_of_keras(case):
    name, arguments, _ = CASES[case]
    kind, recorded = getattr(keras, name), RECORDED[case]["config"]
    assert json.dumps(kind(**arguments).get_config()) == json.dumps(recorded)
    assert kind.from_config(recorded).get_config() == recorded


@pytest.mark.parametrize("case", ["adam_amsgrad", "adam_decay", "sgd_nesterov", "rmsprop_both"])
@pytest.mark.parametrize("way", ["weights", "file"])
def test_a_run_resumes_bit_for_bit(case, way, tmp_path):
    name, arguments, _ = CASES[case]
    first, second = (getattr(keras, name)(**arguments, fused=True) for _ in range(2))
    variables = values(0)
    run(first, variables, {}, steps=range(3))
    resumed = [x.copy() for x in variables] if way == "weights" else values(9)
    second.build(resumed)
    if way == "weights":
        second.set_weights(first.get_weights())
    else:
        first.lr = 0.5
        oc.save(tmp_path / "run", first)
        oc.load(tmp_path / "run", second)
    run(first, variables, {}, steps=range(3, 6))
    run(second, resumed, {}, steps=range(3, 6))
    np.testing.assert_equal(resumed + second.get_weights(), variables + first.get_weights())
