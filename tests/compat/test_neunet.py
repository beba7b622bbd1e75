"""neunet's optimizers, against what its own gave. `record_neunet.py` made the vectors."""

import json
from pathlib import Path

import numpy as np
import pytest

import optimcore as oc
from optimcore.compat import neunet
from tests.compat.neunet_cases import HYPERPARAMETERS, Parameter, backward, model, observed, run

RECORDED = json.loads(Path(__file__).with_name("neunet_vectors.json").read_text())
every_class = pytest.mark.parametrize("name", RECORDED)


def test_these_are_all_of_the_classes():
    assert set(neunet.__all__) == set(RECORDED)


@every_class
@pytest.mark.parametrize("fused", [True, False])
def test_parameters_and_attributes_are_those_of_neunet(name, fused):
    params = model()
    opt = getattr(neunet, name)([*params, params[0]], fused=fused)
    assert list(map(id, opt.params)) == list(map(id, params))
    for ours, theirs in zip(run(opt), RECORDED[name], strict=True):
        assert ours.keys() - {"t"} == theirs.keys() - {"t"}
        for key, expected in theirs.items():
            np.testing.assert_allclose(ours[key], expected, rtol=1e-12, atol=1e-14, err_msg=key)


def test_a_bad_assignment_to_the_state_changes_nothing():
    opt = neunet.AdamW(model())
    before, good = observed(opt), np.ones((2, 2))
    for key, value in [("m", [good]), ("v", [good, good, np.ones(2)]), ("t", -1), ("t", 0.5)]:
        with pytest.raises((TypeError, ValueError), match="must"):
            setattr(opt, key, value)
    with pytest.raises(ValueError, match="shape"):
        opt.m[0] = np.ones(2)
    with pytest.raises(TypeError, match="assign"):
        opt.m.append(good)
    assert observed(opt) == before


def test_m_follows_the_order_of_params():
    named = dict(zip("zab", model(), strict=True))
    opt = neunet.Momentum(named, momentum=0.0, fused=False)
    for p in opt.params:
        p.grad = p.data.copy()
    opt.step()
    np.testing.assert_equal(list(opt.m), [p.grad for p in opt.params])


def test_the_first_step_of_nadam_is_twice_the_rate():
    p = Parameter(np.zeros(2, np.float32))
    p.grad = np.array([3, -0.5], np.float32)
    neunet.NAdam([p], fused=True).step()
    np.testing.assert_allclose(p.data, np.float32([-0.004, 0.004]), rtol=1e-6, strict=True)


@every_class
def test_zero_grad_leaves_zeros_only_in_momentum(name):
    params = model()
    backward(params, 1)
    getattr(neunet, name)(params).zero_grad()
    assert np.array_equal(params[0].grad, np.zeros((2, 2)) if name == "Momentum" else None)
    assert params[2].grad is None


@every_class
def test_a_bad_assignment_changes_nothing(name):
    opt = getattr(neunet, name)(model())
    for key in RECORDED[name][0].keys() & set(HYPERPARAMETERS):
        value = getattr(opt, key)
        with pytest.raises(ValueError, match=key):
            setattr(opt, key, (0.9, 1.0) if key == "betas" else -1.0)
        assert getattr(opt, key) == value


@every_class
def test_a_checkpoint_resumes_bit_for_bit(name, tmp_path):
    runs = [getattr(neunet, name)(model(), lr=lr, clip_norm=1.0) for lr in (0.1, 0.7)]
    for t in range(1, 7):
        if t == 4:
            oc.save(tmp_path / "run", runs[0])
            oc.load(tmp_path / "run", runs[1])
        for opt in runs[: 1 + (t >= 4)]:
            backward(opt.params, t)
            opt.step()
            opt.zero_grad(set_to_none=True)
    np.testing.assert_array_equal(*([p.data for p in opt.params] for opt in runs))


def test_a_checkpoint_of_pytorchs_namesake_is_refused():
    with pytest.raises(ValueError, match=r"neunet\.NAdam"):
        neunet.NAdam(model()).load_state_dict(oc.NAdam(model()).state_dict())
