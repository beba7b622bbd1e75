"""A user's rule follows its surroundings on a device too."""

from tests.cupy_suite.device import cp
from tests.user_rules.programs import run_both


def test_settings_and_masks_are_inputs():
    text = """
        import cupy as cp
        LR, mask = 0.1, cp.ones(4)
        def step(g): return -LR * mask * g * isinstance(g, cp.ndarray)
        def between(i):
            global LR
            LR, mask[i % 4] = LR / 2, i
    """
    info = run_both(text, xp=cp).opt.step_info()
    assert info.fused and info.traces == 2


def test_momentum_outside_the_state_runs_eagerly():
    text = """
        held = {"m": 0.0}
        def step(g):
            held["m"] = 0.9 * held["m"] + g
            return held["m"]
    """
    assert "changes held" in run_both(text, xp=cp).opt.step_info().reason
