"""Any mixture of calls leaves a run that is saved, loaded and copied level with the eager one."""

import copy
import tempfile
from pathlib import Path

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import optimcore as oc
from tests.long_runs.helpers import ALL_OPTIONS, average_of
from tests.optimizer.helpers import refused
from tests.rules import problem

NAMES = list(problem.SHAPES)
RULES = {
    "class": lambda params, **options: oc.AdamW(params, 0.1, amsgrad=True, **options),
    "function": lambda params, **options: oc.Optimizer(params, oc.lamb, {"lr": 0.1}, **options),
}
OPTIONS = [{}, {"skip_nonfinite": True}, {"update_every": 3, "loss_scale": 8.0}, ALL_OPTIONS]
seeds = st.integers(1, 50)


class Run(RuleBasedStateMachine):
    """The reference is eager and never resumed: to go back to a save, it replays its calls."""

    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.path = Path(self.folder.name, "run.safetensors")
        self.calls, self.calls_at_save = [], None

    def teardown(self):
        self.folder.cleanup()

    def fresh(self, fused):
        params = problem.parameters("float64")
        return params, RULES[self.form](params, fused=fused, **self.options)

    def both(self, call):
        self.calls.append(call)
        call(self.opt)
        call(self.reference)

    @initialize(form=st.sampled_from(list(RULES)), options=st.sampled_from(OPTIONS))
    def start(self, form, options):
        self.form, self.options = form, options
        self.params, self.opt = self.fresh(True)
        self.expected, self.reference = self.fresh(False)

    @rule(seed=seeds, missing=st.sets(st.sampled_from(NAMES), max_size=2), count=st.integers(1, 3))
    def steps(self, seed, missing, count):
        for offset in range(count):
            grads = problem.random_tree(seed + offset, "float64", self.reference.loss_scale)
            grads |= dict.fromkeys(missing)
            self.both(lambda opt, grads=grads: opt.step(grads))

    @precondition(lambda self: "skip_nonfinite" in self.options)
    @rule(seed=seeds, name=st.sampled_from(NAMES), bad=st.sampled_from([np.nan, np.inf]))
    def bad_step(self, seed, name, bad):
        grads = problem.random_tree(seed, "float64")
        grads[name].flat[-1] = bad
        self.both(lambda opt: opt.step(grads))

    @rule(name=st.sampled_from(NAMES))
    def refused_step(self, name):
        with refused(self.opt, self.params, name, "shape"):
            self.opt.step({**problem.random_tree(1, "float64"), name: np.ones(2)})

    @rule()
    def flush(self):
        self.both(lambda opt: opt.flush())

    @rule(rate=st.sampled_from([0.0, 0.01, 0.3]))
    def set_rate(self, rate):
        self.both(lambda opt: setattr(opt, "lr", rate))

    @rule()
    def save(self):
        oc.save(self.path, self.opt)
        self.calls_at_save = [*self.calls]

    @precondition(lambda self: self.calls_at_save is not None)
    @rule(fused=st.sampled_from([None, True, False]))
    def load(self, fused):
        """Into the running optimizer, or into a new one of either kind."""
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
        states = (opt.state_dict()["state"] for opt in (self.opt, self.reference))
        for ours, theirs in zip(*map(oc.tree.leaves, states), strict=True):
            np.testing.assert_allclose(ours, theirs, **problem.TOLERANCES["float64"])
        for name in ("steps", "lr", "loss_scale", "skipped"):
            assert getattr(self.opt, name) == getattr(self.reference, name), name
        if "average_decay" in self.options:
            ours = average_of(self.opt, self.params.values())
            theirs = average_of(self.reference, self.expected.values())
            problem.assert_close(ours, theirs, "float64")


TestRun = Run.TestCase
TestRun.settings = settings(
    max_examples=20,
    stateful_step_count=19,  # Too few for the warning about skips in a row.
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
