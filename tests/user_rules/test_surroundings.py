"""With default settings, a rule gives eager's numbers, whatever it reads or changes around it."""

import importlib.util
import inspect
import re
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import optimcore as oc
from tests.user_rules.forms import IMPURE, PURE
from tests.user_rules.programs import run, run_both


@pytest.mark.parametrize("form", PURE)
def test_a_pure_rule_fuses_and_follows_its_surroundings(form):
    default = run_both(PURE[form])
    assert not default.warnings
    assert not any(isinstance(outcome, type) for outcome in default.history)
    assert default.opt.step_info().fused
    assert run(PURE[form], fused=True).history == default.history


@pytest.mark.parametrize("form", IMPURE)
def test_an_impure_rule_runs_eagerly_and_says_where(form, tmp_path):
    what, line, text = IMPURE[form]
    (path := tmp_path / "program.py").write_text(textwrap.dedent(text))
    default = run_both(text, filename=str(path))
    assert not any(isinstance(outcome, type) for outcome in default.history)
    info = default.opt.step_info()
    assert not info.fused
    assert default.warnings == [f"running eagerly, because {info.reason}"]
    assert what in info.reason
    number = int(re.search(r"program\.py:(\d+)", info.reason)[1])
    assert line in path.read_text().splitlines()[number - 1]


@pytest.mark.parametrize("form", ["global", "dict", "self", "mask replaced", "closure", "flag"])
def test_a_setting_that_changes_at_every_step_is_not_traced_at_every_step(form):
    early, late = (run(PURE[form], None, steps).opt.step_info() for steps in (5, 40))
    assert late.fused
    assert late.traces == early.traces <= 3
    assert late.slow_steps == early.slow_steps


def test_a_setting_that_cannot_be_an_input_ends_in_eager_steps():
    text = """
        T = 1
        def step(g): return g * math.cos(T)
        def between(i): global T; T += 1
    """
    default = run_both(text, steps=30)
    assert default.opt.step_info().traces <= 10
    assert "T keeps changing" in default.warnings[0]
    assert "T keeps changing" in default.opt.step_info().reason


def test_a_rule_fuses_again_once_it_is_pure():
    text = """
        DEBUG = True
        def step(g):
            if DEBUG: print(end="")
            return g
        def between(i): global DEBUG; DEBUG = i < 2
    """
    assert run_both(text).opt.step_info().fused


def test_a_deleted_global_gives_eager_s_error():
    text = """
        LR = 1.0
        def step(g): return LR * g
        def between(i): globals().pop("LR") if i == 1 else globals().update(LR=2.0)
    """
    assert run_both(text).history[2] is NameError


def test_an_untraceable_rule_has_its_effects_once_a_step():
    text = """
        calls = []
        def update(grads, state, params=None):
            calls.append(1)
            return oc.tree.scale(float(oc.global_norm(grads)), grads), state
        rule = oc.GradientTransformation(lambda params: (), update)
    """
    assert len(run_both(text).names["calls"]) == 6


def test_fused_true_takes_purity_on_trust_and_keeps_the_guards(capsys):
    text = """
        LR, N, traces = 1.0, 0, []
        def update(grads, state, params=None):
            global N
            N += 1
            print("traced")
            traces.append(1)
            return oc.tree.scale(LR, grads), state
        rule = oc.GradientTransformation(lambda params: (), update)
        def between(i): global LR; LR += 1
    """
    trusted = run(text, fused=True)
    assert capsys.readouterr().out.count("traced") == 2
    assert trusted.names["N"] == len(trusted.names["traces"]) == trusted.opt.step_info().traces == 2
    np.testing.assert_allclose(trusted.history, run(text, fused=False).history, rtol=1e-12)


def test_fused_true_traces_what_no_stand_in_can_serve():
    text = """
        def step(g): return g * type("Settings", (), {"lr": 2.0}).lr
    """
    assert run(text, fused=True).history == run_both(text).history


def test_an_object_among_the_keywords_is_guarded():
    class Settings:
        lr = 1.0

    def update(grads, state, params=None, *, settings):
        return oc.tree.scale(settings.lr, grads), state

    w, settings = np.zeros(1), Settings()
    opt = oc.Optimizer([w], oc.GradientTransformationExtraArgs(lambda params: (), update))
    for settings.lr in (1.0, 2.0, 4.0, 8.0):
        opt.step([np.ones(1)], extra={"settings": settings})
    assert w == 15 and opt.step_info().fused


@pytest.mark.parametrize(
    "options",
    [
        {"clip_norm": 1.0, "average_decay": 0.9},
        {"update_every": 2, "loss_scale": "dynamic"},
        {"skip_nonfinite": True, "clip_value": 0.5},
    ],
    ids=str,
)
def test_with_options(options):
    assert run_both(PURE["self"], **options).opt.step_info().fused
    assert not run_both(IMPURE["generator"][2], **options).opt.step_info().fused


def test_langevin_sampling_has_the_right_variance():
    rng, x = np.random.default_rng(0), np.zeros(2000)
    noisy = oc.stateless(lambda g, _: [-0.05 * g[0] + 0.1**0.5 * rng.normal(size=2000)])
    opt = oc.Optimizer([x], noisy)
    with pytest.warns(RuntimeWarning, match="rng.normal"):
        for _ in range(200):
            opt.step([x.copy()])
    assert 0.9 < x.var() < 1.15


CONTRIB = {
    "acprop": (0.1,),
    "ademamix": (0.1,),
    "adopt": (0.1,),
    "cocob": (),
    "dadapt_adamw": (),
    "dog": (),
    "dowg": (),
    "madgrad": (0.1,),
    "prodigy": (),
    "schedule_free_adamw": (0.1,),
}


@pytest.mark.parametrize("name", CONTRIB)
def test_our_own_rules_fuse_from_a_user_s_module(name, tmp_path, monkeypatch):
    ours = getattr(oc.contrib, name)
    (path := tmp_path / "mine.py").write_text(inspect.getsource(inspect.getmodule(ours)))
    spec = importlib.util.spec_from_file_location("mine", path)
    monkeypatch.setitem(sys.modules, "mine", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    mine, results = getattr(module, name), []
    hyperparams = dict(zip(["learning_rate"], CONTRIB[name], strict=False))
    for rule, given in ((ours, hyperparams), (mine, hyperparams), (mine(*CONTRIB[name]), None)):
        opt = oc.Optimizer([w := np.ones(4)], rule, given)
        for _ in range(4):
            opt.step([w - np.arange(4)])
        assert opt.step_info().fused
        results.append(w)
    np.testing.assert_allclose(results[1:], [results[0]] * 2, rtol=1e-12)


def test_built_in_rules_have_no_guards():
    rule = oc.chain(oc.masked(oc.clip(1.0), [True]), oc.adamw(lambda count: 0.1))
    for opt in (oc.AdamW([np.ones(2)]), oc.Optimizer([np.ones(2)], oc.MultiSteps(rule, 2))):
        opt.step([np.ones(2)])
        assert not opt._stepper.cache.entries[0].guards.reads


SESSION = """\
import numpy as np, optimcore as oc
LR, w, v = 0.1, np.zeros(1), np.zeros(1)
pure = oc.Optimizer([w], oc.stateless(lambda g, p: [-LR * g[0]]))
noisy = oc.Optimizer([v], oc.stateless(lambda g, p: [np.random.rand(1)]))
for LR in (0.1, 0.0, 0.0): pure.step([np.ones(1)]); noisy.step([np.ones(1)])

print("result", w[0], pure.step_info().fused, noisy.step_info().reason)
"""


@pytest.mark.parametrize("how", [["-"], ["-i"]], ids=["script", "REPL"])
def test_without_a_source_file(how):
    done = subprocess.run([sys.executable, *how], input=SESSION, text=True, capture_output=True)
    assert re.search(r"result -0.1 True .*np.random.rand, at <stdin.*>:\d", done.stdout), done
