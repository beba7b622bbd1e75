"""`copy.deepcopy` and `pickle` of a model and its optimizer together."""

import copy
import pickle
import sys

import numpy as np
import pytest

import optimcore as oc
from tests.long_runs.helpers import ALL_OPTIONS, HALVES, draws
from tests.processes import CHECKOUT, output_of


def pickled(value):
    return pickle.loads(pickle.dumps(value))


RATE = oc.cosine_decay_schedule(0.1, 10)
FORMS = {
    "class": lambda params, **options: oc.AdamW(params, RATE, **options),
    "function": lambda params, **options: oc.Optimizer(params, oc.lamb, {"lr": RATE}, **options),
    "ready": lambda params, **options: oc.Optimizer(
        params, oc.chain(oc.clip(1.0), oc.adamw(RATE)), **options
    ),
}


@pytest.mark.parametrize("clone", [copy.deepcopy, pickled])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("wrap", [oc.Param, np.asarray], ids=["objects", "arrays"])
def test_a_copy_made_within_a_window_goes_on_alike_and_apart(wrap, form, clone, fused):
    def train(model, opt, grads):
        for grad in grads:
            opt.step([grad * opt.loss_scale] * 2)
        return [np.array(p.data if wrap is oc.Param else p) for p in model], opt.state_dict()

    model = [wrap(np.ones(19, dtype)) for dtype in (np.float32, HALVES[1])]
    opt = FORMS[form](model, fused=fused, **ALL_OPTIONS)
    before = train(model, opt, draws(3))
    theirs = train(*clone((model, opt)), draws(3))
    np.testing.assert_equal(train(model, opt, []), before)
    np.testing.assert_equal(train(model, opt, draws(3)), theirs)


def test_another_process_can_take_the_pickle_up(tmp_path):
    w = np.zeros(2)
    (tmp_path / "run").write_bytes(pickle.dumps((w, oc.Optimizer(w, oc.sgd(0.5, momentum=0.9)))))
    script = """
import pickle, sys
with open(sys.argv[1], "rb") as file:
    w, opt = pickle.load(file)
opt.step(w + 1)
print(w.tolist())
"""
    output = output_of(sys.executable, "-c", script, tmp_path / "run", cwd=CHECKOUT)
    assert output.strip() == "[-0.5, -0.5]"


def test_a_users_local_function_is_copied_and_is_named_when_it_cannot_be_pickled():
    def halve(grads, state, params=None):
        return oc.tree.map(lambda g: -g / 2, grads), state

    w = np.zeros(2)
    opt = oc.Optimizer(w, oc.chain(oc.GradientTransformation(oc.identity().init, halve)))
    twin_w, twin = copy.deepcopy((w, opt))
    twin.step(np.ones(2))
    assert (w[0], twin_w[0]) == (0, -0.5)
    with pytest.raises((AttributeError, pickle.PicklingError), match="halve"):
        pickle.dumps(opt)
