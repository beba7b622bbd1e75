"""Any mixture of calls leaves a run that is saved, loaded and copied level with the eager one."""

import copy
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import optimcore as oc
from optimcore.optimizers.state import snapshot
from tests.long_runs.helpers import ALL_OPTIONS, average_of
from tests.optimizer.helpers import refused
from tests.rules import problem

NAMES = list(problem.SHAPES)
FALLING = oc.linear_schedule(0.1, 0.01, 20)
RULES = {
    "class": lambda params, **options: oc.AdamW(params, 0.1, amsgrad=True, **options),
    "function": lambda params, **options: oc.Optimizer(params, oc.lamb, {"lr": 0.1}, **options),
    "scheduled": lambda params, **options: oc.SGD(params, FALLING, momentum=0.5, **options),
    "copies the weights": lambda params, **options: oc.Optimizer(
        params, oc.contrib.schedule_free_sgd, {"lr": 0.1}, **options
    ),
}
OPTIONS = [
    {},
    {"update_every": 2},
    {"skip_nonfinite": True},
    {"update_every": 3, "loss_scale": 8.0},
    ALL_OPTIONS,
]
seeds = st.integers(1, 50)


def state_that_counts(opt):
    """A sum counts only while `seen` is true, and a dropped window leaves its own behind.

    Such a window may also have unfrozen a parameter, so the frozen ones count by first values.
    """
    stepper = opt._stepper
    opt.state_dict()  # It brings the state up to date.
    whole = stepper.state_for(stepper.parameters.data(), without=frozenset())
    state = snapshot.state_dict(stepper, whole)["state"]
    for own in state.values():
        if not own.get("seen", True):
            del own["accumulated"]
    return state


class Run(RuleBasedStateMachine):
    """The reference is eager and never resumed: to go back to a save, it replays its calls."""

    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.path = Path(self.folder.name, "run.safetensors")
        self.calls, self.calls_at_save, self.has_assigned = [], None, False

    def teardown(self):
        self.folder.cleanup()

    def fresh(self, fused):
        params = problem.parameters("float64")
        return params, RULES[self.form](params, fused=fused, **self.options)

    def fresh_with_weights_loaded_late(self, fused):
        params = oc.tree.zeros_like(problem.parameters("float64"))
        opt = RULES[self.form](params, fused=fused, **self.options)
        for name, loaded in problem.parameters("float64").items():
            params[name][...] = loaded
        return params, opt

    def both(self, call):
        self.calls.append(call)
        call(self.opt)
        call(self.reference)

    @initialize(form=st.sampled_from(list(RULES)), options=st.sampled_from(OPTIONS))
    def start(self, form, options):
        self.form, self.options = form, options
        self.params, self.opt = self.fresh_with_weights_loaded_late(True)
        self.expected, self.reference = self.fresh(False)

    @rule(seed=seeds, missing=st.sets(st.sampled_from(NAMES), max_size=2), count=st.integers(1, 3))
    def steps(self, seed, missing, count):
        for offset in range(count):
            grads = problem.random_tree(seed + offset, "float64", self.reference.loss_scale)
            grads |= dict.fromkeys(missing)
            self.both(lambda opt, grads=grads: opt.step(grads))

    @rule(seed=seeds, name=st.sampled_from(NAMES), bad=st.sampled_from([np.nan, np.inf]))
    def bad_window(self, seed, name, bad):
        """The reference never sees one that raises: to it, nothing has happened."""
        grads = problem.random_tree(seed, "float64")
        grads[name].flat[-1] = bad
        if {"skip_nonfinite", "loss_scale"} & set(self.options):
            self.both(lambda opt: opt.step(grads))
            return
        self.flush()
        with pytest.raises(ValueError, match=f"'{name}'"):
            self.opt.step(grads)
            self.opt.flush()

    @rule(seed=seeds)
    def the_same_step_from_three_threads(self, seed):
        grads = problem.random_tree(seed, "float64", self.reference.loss_scale)
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(self.opt.step, [grads] * 3))
        for _ in range(3):
            self.calls.append(lambda opt: opt.step(grads))
            self.reference.step(grads)

    @rule()
    def a_signal_handler_saves_and_raises_within_a_step(self):
        def handler(number, frame):
            self.save()
            raise InterruptedError

        usual = signal.signal(signal.SIGUSR1, handler)
        try:
            with pytest.raises(InterruptedError):
                self.opt.step(lambda params: signal.raise_signal(signal.SIGUSR1))
        finally:
            signal.signal(signal.SIGUSR1, usual)

    @rule(limit=st.sampled_from([None, 0.5]))
    def set_clip_norm(self, limit):
        self.has_assigned = True
        self.both(lambda opt: setattr(opt, "clip_norm", limit))

    @precondition(lambda self: self.form in ("class", "scheduled"))
    @rule(uphill=st.booleans())
    def set_a_flag(self, uphill):
        self.both(lambda opt: opt.param_groups[0].update(maximize=uphill))

    @rule()
    def refused_key(self):
        with refused(self.opt, self.params, "weight_decay"):
            self.opt.param_groups[0]["weight_decy"] = 0.1

    @rule(name=st.sampled_from(NAMES))
    def refused_step(self, name):
        with refused(self.opt, self.params, name, "shape"):
            self.opt.step({**problem.random_tree(1, "float64"), name: np.ones(2)})

    @rule()
    def flush(self):
        self.both(lambda opt: opt.flush())

    @rule(rate=st.sampled_from([0.0, 0.01, 0.3]))
    def set_rate(self, rate):
        self.has_assigned |= self.form == "scheduled"
        self.both(lambda opt: setattr(opt, "lr", rate))

    @rule()
    def save(self):
        oc.save(self.path, self.opt)
        self.calls_at_save, self.has_assigned = [*self.calls], False

    @precondition(lambda self: self.calls_at_save is not None)
    @rule(fused=st.sampled_from([None, True, False]))
    def load(self, fused):
        """Into the running optimizer, or into a new one of either kind."""
        if fused is None and self.has_assigned:  # It would keep what it was given since the save.
            fused = True
        if fused is not None:
            self.params, self.opt = self.fresh(fused)
        oc.load(self.path, self.opt)
        self.expected, self.reference = self.fresh(False)
        self.calls = [*self.calls_at_save]
        for call in self.calls:
            call(self.reference)

    @rule()
    def go_on_with_a_copy(self):
        self.params, self.opt = copy.deepcopy((self.params, self.opt))

    @invariant()
    def level(self):
        problem.assert_close(self.params, self.expected, "float64")
        states = map(state_that_counts, (self.opt, self.reference))
        for ours, theirs in zip(*map(oc.tree.leaves, states), strict=True):
            np.testing.assert_allclose(ours, theirs, **problem.TOLERANCES["float64"])
        for name in ("steps", "lr", "clip_norm", "loss_scale", "skipped"):
            assert getattr(self.opt, name) == getattr(self.reference, name), name
        if "average_decay" in self.options:
            ours = average_of(self.opt, self.params.values())
            theirs = average_of(self.reference, self.expected.values())
            problem.assert_close(ours, theirs, "float64")


TestRun = Run.TestCase
TestRun.settings = settings(
    max_examples=30,
    stateful_step_count=19,  # Too few for the warning about skips in a row.
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
