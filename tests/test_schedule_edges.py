"""Schedulers from every epoch and with added groups, and schedules at their edges."""

import math
import warnings

import jax.numpy as jnp
import numpy as np
import pytest

import optimcore as oc
from optimcore import lr_scheduler as ours
from optimcore import schedules
from tests import test_lr_scheduler as table
from tests.test_lr_scheduler import MAKERS, SIMPLE, history, optimizer

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
EPOCHS = 14


def in_turn(*members, milestones):
    return lambda s, o, **k: s.SequentialLR(o, [make(s, o) for make in members], milestones, **k)


def at_once(*members):
    return lambda s, o, **k: s.ChainedScheduler([make(s, o, **k) for make in members])


TWO = in_turn(SIMPLE["constant"], SIMPLE["exponential"], milestones=[2])
RESUMABLE = {
    **SIMPLE,
    "sequential": TWO,
    "sequential-4": in_turn(
        *map(SIMPLE.get, ["linear", "step", "restarts-2", "cyclic"]), milestones=[0, 5, 9]
    ),
    "nested": in_turn(table.sequential, table.chained, table.sequential, milestones=[5, 9]),
    "members-too": lambda s, o, **k: s.SequentialLR(
        o, [SIMPLE[name](s, o, **k) for name in ("linear", "cosine")], [4], **k
    ),
    "chained": at_once(*map(SIMPLE.get, ["linear", "step", "cosine"])),
    "chained-lambda": at_once(SIMPLE["lambda"], SIMPLE["exponential"]),
    "chained-sequential": at_once(TWO, SIMPLE["step"]),
    "chained-sequential-last": at_once(SIMPLE["step"], TWO),
}


@pytest.mark.parametrize("name", RESUMABLE)
def test_start_from_each_last_epoch_is_a_run_that_stepped_there(name):
    make = RESUMABLE[name]
    stepped, groups, expected = make(ours, optimizer()), [], []
    for _ in range(EPOCHS + 3):
        groups.append(table.settings(stepped.optimizer))
        expected.append(table.reading(stepped))
        stepped.step()
    unused = [{"initial_lr": group["initial_lr"], "lr": group["initial_lr"]} for group in groups[0]]
    for last in range(EPOCHS):
        # An optimizer that never ran, and those saved before and after the scheduler's step.
        for saved in (unused, groups[last], groups[last + 1]):
            opt = optimizer()
            for group, values in zip(opt.param_groups, saved, strict=True):
                group.update(values)
            rows = history(make(ours, opt, last_epoch=last), range(2))
            np.testing.assert_allclose(rows, expected[last + 1 : last + 4], 1e-12, err_msg=last)


def test_sequential_from_a_last_epoch():
    opt = oc.SGD([np.ones(1)], lr=1.0)
    members = [ours.ConstantLR(opt, 0.1, 2), ours.ExponentialLR(opt, 0.5)]
    assert ours.SequentialLR(opt, members, [2], last_epoch=3).get_last_lr() == [0.25]


def one_group():
    return oc.Adam([{"params": [np.ones(2)]}], 0.1)


GROWING = {name: make for name, make in MAKERS.items() if name not in ("cyclic-2", "one-cycle-3")}
GROWING |= {"lambda": lambda s, o: s.LambdaLR(o, lambda e: 0.9**e)}
del GROWING["plateau-max"]


@pytest.mark.parametrize("name", GROWING)
def test_added_group_is_scheduled_saved_and_loaded(name):
    scheduler = GROWING[name](ours, one_group())
    opt = scheduler.optimizer
    opt.add_param_group({"params": [np.ones(2)], "lr": opt.lr, "initial_lr": 0.1})
    early = scheduler.state_dict()
    history(scheduler, range(2))
    late, rows = scheduler.state_dict(), history(scheduler, range(2, 20))
    assert [row[0] for row in rows] == [row[1] for row in rows]
    assert rows[-1][::2] == rows[-1][1::2]
    for is_added_first in (True, False):
        for state, start in ((early, 0), (late, 2)):
            other = one_group()
            resumed = None if is_added_first else GROWING[name](ours, other)
            other.add_param_group({"params": [np.ones(2)]})
            resumed = resumed or GROWING[name](ours, other)
            resumed.load_state_dict(state)
            assert history(resumed, range(start, 20))[-1] == rows[-1]


@pytest.mark.parametrize("epoch", range(5, 12))
def test_group_added_past_the_trough_joins_the_curve(epoch):
    scheduler = ours.CosineAnnealingLR(one_group(), 5)
    history(scheduler, range(epoch))
    scheduler.optimizer.add_param_group({"params": [np.ones(2)], "lr": 0.2})
    for row in history(scheduler, range(12))[1:]:
        assert row[1] == pytest.approx(2 * row[0])


def test_added_group_needs_its_own_argument_where_the_others_differ():
    scheduler = SIMPLE["lambda"](ours, optimizer())
    scheduler.optimizer.add_param_group({"params": [np.ones(2)]})
    before = scheduler.state_dict()
    with pytest.raises(ValueError, match=r"append the new group's to scheduler\.lr_lambdas"):
        scheduler.step()
    assert scheduler.state_dict() == before
    scheduler.lr_lambdas.append(lambda epoch: 0.5)
    scheduler.step()
    assert scheduler.get_last_lr()[2] == 0.05


@pytest.mark.parametrize("name", ["step", "lambda", "restarts", "chained", "sequential-4"])
def test_step_before_the_optimizers_warns_once(name):
    with pytest.warns(UserWarning, match=r"before `optimizer\.step\(\)`") as caught:
        history(MAKERS[name](ours, optimizer()), range(15))
    assert [warning.filename for warning in caught] == [table.__file__]


def test_skipped_accumulated_and_resumed_steps_do_not_warn():
    def make(**options):
        return oc.SGD([np.ones(1)], 0.1, fused=False, **options)

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for options, grad in [
            ({}, 1.0),
            ({"update_every": 2}, 1.0),
            ({"skip_nonfinite": True}, math.nan),
            ({"loss_scale": "dynamic"}, math.inf),
        ]:
            scheduler = TWO(ours, make(**options))
            scheduler.optimizer.step([np.full(1, grad)])
            scheduler.step()
        loaded = TWO(ours, make())
        loaded.load_state_dict(scheduler.state_dict())
        loaded.step()
        for name in ("step", "sequential", "chained"):
            opt = make()
            opt.param_groups[0]["initial_lr"] = 0.1
            RESUMABLE[name](ours, opt, last_epoch=0).step()


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("value", [2.0, 0.0, -2.0])
def test_plateau_of_any_sign(mode, value):
    opt = one_group()
    scheduler = ours.ReduceLROnPlateau(opt, mode, factor=0.5, patience=2)
    for _ in range(10):
        scheduler.step(value)
    assert opt.lr == 0.0125
    for epoch in range(1, 10):
        scheduler.step(value + epoch * (0.01 if mode == "max" else -0.01))
    assert opt.lr == 0.0125


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("patience", "scale"), [(3, 0.5**3), (0, 0.5**9)])
def test_contrib_plateau_of_any_sign(fused, patience, scale):
    for value in (2.0, 0.0, -2.0):
        tx = oc.contrib.reduce_on_plateau(0.5, patience)
        opt = oc.Optimizer(np.ones(1), tx, fused=fused)
        for loss in [value] * 10 + [value - 0.01, value - 0.02, value - 0.03]:
            opt.step(np.ones(1), value=loss)
        assert opt.state.scale == scale


def curves(n):
    """Yield each schedule whose phases are `n` long, and its last value."""
    s = schedules
    cycle = {"init_value": 0.0, "peak_value": 1.0, "warmup_steps": n, "decay_steps": 2 * n}
    yield s.constant_schedule(1.0), 1.0
    yield s.linear_schedule(1.0, 1e-20, n, n), 1e-20
    for power in (0.5, 2):
        yield s.polynomial_schedule(1.0, 0.1, power, n), 0.1
        yield s.cosine_decay_schedule(1.0, n, 0.1, power), 0.1
        yield s.warmup_cosine_decay_schedule(0.0, 1.0, n, n, 0.1, power), 0.1
    yield s.warmup_constant_schedule(0.0, 1.0, n), 1.0
    for staircase in (False, True):
        yield s.exponential_decay(1.0, n, 0.5, n, staircase), 0.0 if n else 1.0
        yield s.exponential_decay(0.1, n, 2.0, n, staircase, 1.0), 1.0 if n else 0.1
        yield s.exponential_decay(0.0, n, 2.0, n, staircase, 1.0), 0.0
    yield s.warmup_exponential_decay_schedule(0.0, 1.0, n, n, 0.5, end_value=0.1), 0.1 if n else 1.0
    for share in (0.0, 0.3, 1.0):
        yield s.linear_onecycle_schedule(n, 1.0, share, share, 10, 10), 0.01
        yield s.cosine_onecycle_schedule(n, 1.0, share, 10, 10), 0.01
    yield s.sgdr_schedule([cycle, cycle]), 0.0
    yield s.piecewise_constant_schedule(1.0, {n: 0.5, n + 1: 0.0}), 0.0
    for kind in ("linear", "cosine"):
        yield s.piecewise_interpolate_schedule(kind, 1.0, {n: 0.5, n + 1: 0.2}), 0.1
    yield s.noam_schedule(1, n), 2**-15.5
    yield s.join_schedules([s.constant_schedule(1.0), s.linear_schedule(1.0, 0.1, n)], [n]), 0.1
    yield s.compose_schedules([s.linear_schedule(0.0, 1.0, n), s.constant_schedule(0.5)]), 0.5


@pytest.mark.parametrize("n", [0, 1, 7])
def test_schedules_stay_in_range_and_agree_for_every_kind_of_count(n):
    counts = [*range(4 * n + 3), 10**6, 2**31 - 1]
    for schedule, last in curves(n):
        values = [schedule(count) for count in counts]
        assert all(0 <= value <= 1 for value in values), schedule
        assert values[-1] == pytest.approx(last, abs=0), schedule
        assert 0 <= schedule(2**62) <= 1, schedule
        for kind in (np.int64, np.int32, np.uint32, np.float64, jnp.int32):
            found = np.broadcast_to(schedule(kind(np.array(counts))), len(counts))
            np.testing.assert_allclose(found, values, 1e-5, 1e-6, err_msg=f"{schedule} {kind}")
