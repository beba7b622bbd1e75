"""A resumed run is the run that was saved, or the load is refused with both values."""

import copy
import pickle
import threading

import numpy as np
import pytest

import optimcore as oc
from optimcore import lr_scheduler
from optimcore.compat import keras
from tests.checkpoints.helpers import everything, model, refused, train


def through_file(source, target, path):
    oc.save(path, source)
    oc.load(path, target)


def through_state_dict(source, target, path):
    for ours, theirs in zip(*(x._stepper.parameters.data() for x in (target, source)), strict=True):
        ours[...] = theirs
    target.load_state_dict(source.state_dict())


@pytest.fixture(params=[through_file, through_state_dict])
def resume(request, path):
    return lambda source, target: request.param(source, target, path)


def made(make, calls=0):
    params = model()
    return train(make(params), params, range(calls)), params


def assert_go_on_alike(*runs):
    first, second = (everything(train(*run, range(4, 7)), run[1]) for run in runs)
    assert first == second


def scheduled(params, rate=1.0, **options):
    return oc.SGD(params, oc.constant_schedule(rate), **{"clip_norm": 2.0} | options, fused=False)


@pytest.mark.parametrize(
    "clone", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("lr", 1e-3),
        ("clip_norm", 0.5),
        ("clip_norm", None),
        ("clip_value", 0.1),
        ("update_every", 2),
        ("average_decay", 0.5),
        ("loss_scale", 4.0),
        ("skip_nonfinite", True),
    ],
)
def test_what_was_assigned_comes_back_at_every_resume(name, value, clone, resume):
    run = made(scheduled, 2)
    setattr(run[0], name, value)
    second, third = made(scheduled), made(scheduled)
    resume(clone(run[0]), second[0])
    resume(second[0], third[0])
    assert getattr(third[0], name) == value
    assert_go_on_alike(run, third)


def test_what_was_not_assigned_stays_the_constructors(resume):
    first = made(lambda params: oc.SGD(params, 0.3, clip_norm=1.0, fused=False), 2)[0]
    second = made(lambda params: oc.SGD(params, 0.1, clip_norm=3.0))[0]
    third = made(lambda params: scheduled(params, 0.25, clip_norm=4.0))[0]
    resume(first, second)
    resume(second, third)
    assert [(x.lr, x.clip_norm) for x in (second, third)] == [(0.3, 3.0), (0.25, 4.0)]


@pytest.mark.parametrize("schedule", [oc.linear_schedule(0.5, 0.1, 8), lambda step: 0.5])
@pytest.mark.parametrize("rate", [0.1, lambda step: 1.0])
def test_an_assigned_schedule_must_be_assigned_again(rate, schedule, resume):
    run, resumed = (made(lambda params: oc.SGD(params, rate, fused=False)) for _ in "ab")
    run[0].lr = schedule
    with refused(*resumed, "lr of group 0 was assigned .*schedule.* assign it again"):
        resume(run[0], resumed[0])
    resumed[0].lr = schedule
    resume(train(*run, range(2)), resumed[0])
    assert_go_on_alike(run, resumed)


def of_function(function, **arguments):
    return lambda params: oc.Optimizer(params, function, {"lr": 0.1} | arguments, fused=False)


def of_class(kind, **arguments):
    return lambda params: kind(params, 0.1, **arguments, fused=False)


def ready(rule):
    return lambda params: oc.Optimizer(params, rule, fused=False)


def matrices(params):
    return {name: x.ndim > 1 for name, x in params.items()}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "makers",
    [
        (of_class(oc.SGD, maximize=True), of_class(oc.SGD)),
        (of_class(oc.Adam, amsgrad=True), of_class(oc.Adam)),
        (of_class(oc.SGD, momentum=0.9, nesterov=True), of_class(oc.SGD)),
        (of_function(oc.sgd, momentum=0.9), of_function(oc.sgd)),
        (of_function(oc.adam, mu_dtype=np.float16), of_function(oc.adam)),
        (of_function(oc.adam, mu_dtype="float16"), of_function(oc.adam, mu_dtype=np.dtype("f8"))),
    ],
)
def test_flags_come_from_the_file(makers, order, resume):
    saving, loading = makers[::order]
    run, resumed = made(saving, 2), made(loading)
    resume(run[0], resumed[0])
    assert_go_on_alike(run, resumed)


def test_keras_flags_come_from_the_file(path):
    source, target = keras.SGD(0.1, 0.9, nesterov=True), keras.SGD(0.1)
    weights = [np.ones(2), np.ones(2)]
    source.apply_gradients([(np.ones(2), weights[0])])
    target.build(weights[1:])
    through_file(source, target, path)
    for optimizer, weight in zip((source, target), weights, strict=True):
        optimizer.apply_gradients([(np.ones(2), weight)])
    assert target.get_config() == source.get_config()
    np.testing.assert_array_equal(*weights)


@pytest.mark.parametrize(
    ("saving", "loading", "message"),
    [
        (ready(oc.adam(0.1)), ready(oc.adamax(0.1)), "rule adam, and this optimizer's is adamax"),
        (
            ready(oc.chain(oc.clip(1.0), oc.adam(0.1, nesterov=True))),
            ready(oc.chain(oc.clip(1.0), oc.adam(0.1))),
            "adam.nesterov=True, and this optimizer's has False",
        ),
        (
            of_function(lambda lr: oc.adam(lr)),
            of_function(lambda lr: oc.adamax(lr)),
            "rule adam, and this optimizer's is adamax",
        ),
        (
            of_function(oc.adamw, mask=matrices),
            of_function(oc.adamw, mask=lambda params: dict.fromkeys(params, False)),
            r"was a mask that selects \['weight'\], and is a mask that selects \[\]",
        ),
        (of_function(oc.adamw, mask=matrices), of_function(oc.adamw), "mask .* and is None"),
        (
            of_function(lambda lr, inner: oc.chain(inner, oc.scale(-lr)), inner=oc.clip(1.0)),
            of_function(lambda lr, inner: oc.chain(inner, oc.scale(-lr)), inner=oc.identity()),
            r"chain\(clip, scale\).*chain\(identity, scale\)",
        ),
    ],
)
def test_another_rule_is_refused(saving, loading, message, resume):
    optimizer, params = made(loading)
    with refused(optimizer, params, message):
        resume(made(saving)[0], optimizer)


def test_keras_tells_assignments_from_its_constructor(path):
    source, target = keras.SGD(0.1), keras.SGD(oc.constant_schedule(1.0))
    for optimizer in (source, target):
        optimizer.build([np.ones(2)])
    through_file(source, target, path)
    assert target._decayed_lr() == 1.0
    source.learning_rate, source.clipvalue = 0.25, 0.5
    through_file(source, target, path)
    assert (target._decayed_lr(), target.clipvalue) == (0.25, 0.5)


def test_an_argument_may_be_any_class(resume):
    make = of_function(lambda lr, kind=np.ndarray: oc.adam(lr))
    run, resumed = made(make, 2), made(make)
    resume(run[0], resumed[0])
    assert_go_on_alike(run, resumed)


def test_a_ready_rule_keeps_its_numbers(resume):
    weights = np.zeros(1)
    optimizer = oc.Optimizer(weights, oc.sgd(0.25))
    resume(oc.Optimizer(np.zeros(1), oc.sgd(1.0)), optimizer)
    optimizer.step(np.ones(1))
    assert weights[0] == -0.25


def test_a_mask_may_be_given_in_another_form(resume):
    run = made(of_function(oc.adamw, mask=matrices), 2)
    resumed = made(of_function(oc.adamw, mask={name: name == "weight" for name in run[1]}))
    resume(run[0], resumed[0])
    assert_go_on_alike(run, resumed)


class Warmup(lr_scheduler.LRScheduler):
    def __init__(self, optimizer, length):
        self.length = length
        super().__init__(optimizer)

    def get_lr(self):
        return [min(1, (self.last_epoch + 1) / self.length) * x for x in self.base_lrs]


def sequence(optimizer, milestone=3, length=5):
    members = [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, length)]
    return lr_scheduler.SequentialLR(optimizer, members, [milestone])


SCHEDULERS = {
    "ConstantLR": lambda o, n: lr_scheduler.ConstantLR(o, total_iters=n),
    "CosineAnnealingLR": lr_scheduler.CosineAnnealingLR,
    "CosineAnnealingWarmRestarts": lr_scheduler.CosineAnnealingWarmRestarts,
    "CyclicLR": lambda o, n: lr_scheduler.CyclicLR(o, n, 30),
    "ExponentialLR": lr_scheduler.ExponentialLR,
    "LambdaLR": lambda o, n: lr_scheduler.LambdaLR(o, oc.linear_schedule(1.0, 0.5, n)),
    "LinearLR": lambda o, n: lr_scheduler.LinearLR(o, total_iters=n),
    "MultiStepLR": lambda o, n: lr_scheduler.MultiStepLR(o, [n]),
    "MultiplicativeLR": lambda o, n: lr_scheduler.MultiplicativeLR(o, oc.constant_schedule(n)),
    "OneCycleLR": lambda o, n: lr_scheduler.OneCycleLR(o, n, 8),
    "PolynomialLR": lr_scheduler.PolynomialLR,
    "ReduceLROnPlateau": lambda o, n: lr_scheduler.ReduceLROnPlateau(o, min_lr=n),
    "StepLR": lr_scheduler.StepLR,
    "SequentialLR": sequence,
    "in a sequence": lambda o, n: sequence(o, length=n),
    "in a chain": lambda o, n: lr_scheduler.ChainedScheduler([lr_scheduler.StepLR(o, n)]),
    "a user's": Warmup,
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_with_other_arguments_is_refused(name, path):
    runs = [made(of_class(oc.SGD, momentum=0.9)) for _ in range(3)]
    held = [SCHEDULERS[name](run[0], n) for run, n in zip(runs, (10, 20, 10), strict=True)]
    train(*runs[0], range(1))
    held[0].step(*[1.0] * (name == "ReduceLROnPlateau"))
    oc.save(path, runs[0][0])
    with refused(*runs[1], r"has \w+=.*10.*, and this one has .*20.*To extend"):
        oc.load(path, runs[1][0])
    oc.load(path, runs[2][0])
    assert held[2].state_dict() == held[0].state_dict()


def test_the_way_to_extend_a_run(path):
    def cosine(length, epochs=0):
        scheduler = lr_scheduler.CosineAnnealingLR(oc.SGD(np.ones(1), 1.0), length)
        for _ in range(epochs):
            scheduler.optimizer.step(np.ones(1))
            scheduler.step()
        return scheduler

    finished, extended = cosine(10, 10), cosine(10)
    through_file(finished.optimizer, extended.optimizer, path)
    extended.T_max = 20
    extended.step(extended.last_epoch)
    for resumed in (cosine(10), cosine(20)):
        through_file(extended.optimizer, resumed.optimizer, path)
        resumed.step()
        assert resumed.optimizer.lr == pytest.approx(cosine(20, 11).optimizer.lr, rel=1e-12)


def test_a_save_waits_for_a_schedulers_step(path):
    optimizer = oc.SGD(np.ones(1), 1.0)
    saving = threading.Thread(target=oc.save, args=(path, optimizer))

    def factor(epoch):
        if epoch:
            saving.start()
            saving.join(0.1)
        return 0.5**epoch

    scheduler = lr_scheduler.LambdaLR(optimizer, factor)
    optimizer.step(np.ones(1))
    scheduler.step()
    saving.join()
    resumed = lr_scheduler.LambdaLR(oc.SGD(np.ones(1), 1.0), lambda epoch: 0.5**epoch)
    oc.load(path, resumed.optimizer)
    assert (resumed.last_epoch, resumed.optimizer.lr) == (1, 0.5)
