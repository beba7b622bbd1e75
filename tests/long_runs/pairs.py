"""A short run under any set of options, which must be the same eager, fused and resumed."""

import functools
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

import optimcore as oc
from tests.engine.helpers import to_host

# Square, so that SOAP's bases do not turn on the last bit.
SHAPES = {"table": (64, 64), "w": (6, 6), "bias": (6,)}
CALLS = 6


class Feature(NamedTuple):
    options: dict[str, Any] = {}  # noqa: RUF012
    dtype: Any = None
    is_sparse: bool = False
    is_weighted: bool = False
    thaws: bool = False


FEATURES = {
    "clip_norm": Feature({"clip_norm": 10.0}),
    "clip_value": Feature({"clip_value": 1.0}),
    "unchecked": Feature({"check_finite": False}),
    "skip_nonfinite": Feature({"skip_nonfinite": True}),
    "loss_scale": Feature({"loss_scale": "dynamic"}),
    "weighted window": Feature({"update_every": 2}, is_weighted=True),
    "average_decay": Feature({"average_decay": 0.5}),
    "overrides": Feature({"overrides": {"table": {"lr_scale": 0.5}}}),
    "buffers": Feature({"buffers": {"mean": np.ones(2)}}),
    "frozen": Feature(thaws=True),
    "sparse": Feature(is_sparse=True),
    "lazy": Feature({"lazy": True}, is_sparse=True),
    "int8": Feature({"state_dtype": "int8"}),
    "bfloat16 state": Feature({"state_dtype": "bfloat16"}),
    "bfloat16 weights": Feature(dtype=ml_dtypes.bfloat16),
    "stochastic_rounding": Feature({"stochastic_rounding": True}, dtype=np.float16),
    "record_norms": Feature({"record_norms": True}),
}


def cautious_adamw(learning_rate: float = 0.05):
    return oc.cautious(oc.adamw(learning_rate))


RULES = {
    "AdamW": functools.partial(oc.AdamW, lr=0.05),
    "AdamWScheduleFree": functools.partial(oc.AdamWScheduleFree, lr=0.05),
    "MuonAdamW": functools.partial(oc.MuonAdamW, lr=0.05, adamw_lr=0.05),
    "SOAP": functools.partial(oc.SOAP, lr=0.05, precondition_frequency=2),
    "cautious": lambda params, **options: oc.Optimizer(params, cautious_adamw, **options),
}


def joined(names):
    features = [FEATURES[name] for name in names]
    options = {key: value for feature in features for key, value in feature.options.items()}
    _, *others = zip(*features, strict=True)
    return Feature(options, *(next(filter(None, values), None) for values in others))


def draw(seed):
    rng = np.random.default_rng(seed)
    return {name: rng.normal(size=shape).astype(np.float32) for name, shape in SHAPES.items()}


class Run:
    def __init__(self, rule, feature, place=np.array, **options):
        self.feature, self.place, dtype = feature, place, feature.dtype or np.float32
        self.params = {name: place((0.1 * x).astype(dtype)) for name, x in draw(0).items()}
        self.start = self.weights()
        self.opt = RULES[rule](self.params, **feature.options, **options)

    def weights(self):
        return {name: to_host(x).astype(np.float64) for name, x in self.params.items()}

    def train(self, calls):
        feature, place = self.feature, self.place
        for call in calls:
            grads = {name: x * self.opt.loss_scale for name, x in draw(call + 1).items()}
            table, grads = grads["table"], oc.tree.map(place, grads)
            if feature.is_sparse:  # The first lists every row, and so has full rank.
                rows = np.roll(np.arange(64), call)[: 40 if call else 64]
                grads["table"] = oc.Rows(place(rows), place(table[rows]))
            if feature.thaws and call < 2:
                grads["w"] = None
            self.opt.step(grads, **({"weight": 1 + call} if feature.is_weighted else {}))
        return self


def assert_composes(rule, feature, path, place=np.array):
    fused = Run(rule, feature, place, fused=True).train(range(3))
    oc.save(path, fused.opt)
    weights = fused.train(range(3, CALLS)).weights()
    assert fused.opt.steps == CALLS // fused.opt.update_every

    resumed = Run(rule, feature, place, fused=True)
    oc.load(path, resumed.opt)
    np.testing.assert_equal(resumed.train(range(3, CALLS)).weights(), weights)

    # A last bit that differs can tip a rounding to 8 or 16 bits, in a few elements.
    is_rounded = feature.dtype or "state_dtype" in feature.options
    eager = Run(rule, feature, fused=False).train(range(CALLS))
    for name, expected in eager.weights().items():
        moved = np.linalg.norm(expected - eager.start[name])
        assert np.linalg.norm(weights[name] - expected) < (1e-2 if is_rounded else 1e-3) * moved
    if fused.opt.record_norms:
        for name, norms in eager.opt.norms.items():
            np.testing.assert_allclose(fused.opt.norms[name], norms, rtol=1e-2)
