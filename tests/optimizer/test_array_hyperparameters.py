"""Rates and decays that are arrays, with which a population trains at once."""

import copy
import inspect
import pickle

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import optimcore as oc

rng = np.random.default_rng(0)
WEIGHTS = [rng.normal(size=shape).astype(np.float32) for shape in [(3, 4, 5), (3, 1, 5)]]
GRADS = [[rng.normal(size=w.shape).astype(np.float32) for w in WEIGHTS] for _ in range(6)]
TAKE_ARRAYS = {
    "adamw": "b1 b2 weight_decay",
    "nadamw": "b1 b2 weight_decay",
    "adamaxw": "b1 b2 weight_decay",
    "adabelief": "b1 b2",
    "amsgrad": "b1 b2",
    "yogi": "b1 b2",
    "adan": "b1 b2 b3 weight_decay",
    "lion": "b1 b2 weight_decay",
    "radam": "b1",
    "rmsprop": "decay momentum",
    "adadelta": "rho weight_decay",
    "sgd": "momentum",
    **dict.fromkeys(["Adam", "AdamW", "Adamax", "Lion", "Adan"], "betas weight_decay"),
    "SGD": "momentum weight_decay",
    "Momentum": "momentum",
    "RMSprop": "alpha momentum weight_decay",
    "Adagrad": "weight_decay",
    "Adadelta": "rho weight_decay",
}


def column(*values):
    return np.array(values).reshape(-1, 1, 1)


def weights():
    return copy.deepcopy(WEIGHTS)


def trained(optimizer, params, grads=GRADS):
    for each in grads:
        optimizer.step(each)
    return params


def assert_close(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == np.float32
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


def make(name, params, values, **options):
    """`values` are for the rate, and for all the other arguments."""
    source = getattr(oc, name)
    arguments = dict.fromkeys(TAKE_ARRAYS[name].split(), values[1])
    if "betas" in arguments:
        arguments["betas"] = (values[1],) * (3 if name == "Adan" else 2)
    if inspect.isclass(source):
        return source(params, lr=values[0], **arguments, **options)
    return oc.Optimizer(params, source(values[0], **arguments), **options)


@pytest.mark.parametrize(
    ("name", "fused"),
    [*((name, False) for name in TAKE_ARRAYS), ("adamw", True), ("AdamW", True), ("SGD", True)],
)
def test_a_population_trains_as_its_members_do_alone(name, fused):
    rates, decays, params = column(0.01, 0.03, 0.1), column(0, 0.6, 0.9), weights()
    optimizer = make(name, params, (rates, decays), fused=fused)
    trained(optimizer, params, GRADS[:3])
    rates *= 0.5
    trained(optimizer, params, GRADS[3:])
    state = optimizer.state_dict()["state"]
    assert all(x.dtype == np.float32 for x in oc.tree.leaves(state) if np.ndim(x))
    for i in range(3):
        own, grads = [w[i] for w in weights()], [[g[i] for g in each] for each in GRADS]
        rate = lambda step, i=i: rates[i].item() * (2 if step < 3 else 1)  # noqa: E731
        alone = make(name, own, (rate, decays[i].item()), fused=False)
        assert_close([p[i] for p in params], trained(alone, own, grads))


@pytest.mark.parametrize("name", ["adamw", "lion", "rmsprop", "sgd"])
@pytest.mark.parametrize("asarray", [np.asarray, jnp.asarray, torch.asarray])
def test_the_functional_form_has_the_numbers_of_optax(name, asarray):
    def run(library, convert):
        rates, decays = (convert(column(*x)) for x in [(0.01, 0.03, 0.1), (0.3, 0.6, 0.9)])
        arguments = dict.fromkeys(TAKE_ARRAYS[name].split(), decays)
        tx = getattr(library, name)(lambda step: rates / (1 + step), **arguments)
        params = list(map(convert, WEIGHTS))
        state = tx.init(params)
        for grads in GRADS:
            updates, state = tx.update(list(map(convert, grads)), state, params)
            params = [p + u for p, u in zip(params, updates, strict=True)]
        return list(map(np.asarray, params))

    assert_close(run(oc, asarray), run(optax, jnp.asarray))


@pytest.mark.parametrize("name", TAKE_ARRAYS)
def test_bad_arrays_are_refused(name):
    good = column(0.1, 0.2, 0.3)
    for bad in (column(0.1, -0.1, 0.1), column(0.1, np.nan, 0.1), column(0.1, np.inf, 0.1)):
        for values in [(bad, good), (good, bad)]:
            with pytest.raises(ValueError, match="each element of"):
                make(name, weights(), values)
    with pytest.raises(TypeError, match="float32 or float64"):
        make(name, weights(), (column(1, 2, 3), good))
    for misfit in (np.full((3, 4, 1), 0.5), good[None], good[:2]):
        for values in [(misfit, 0.5), (0.5, misfit)]:
            params = weights()
            with pytest.raises(ValueError, match="does not broadcast to a parameter"):
                trained(make(name, params, values), params)
            np.testing.assert_equal(params, WEIGHTS)


def test_arrays_are_refused_where_they_have_no_meaning():
    half = column(0.5, 0.5, 0.5)
    for attempt in (
        lambda: oc.Adam(weights(), eps=half),
        lambda: oc.Adafactor(weights(), lr=half),
        lambda: oc.Adafactor(weights(), lr=lambda step: half),
        lambda: oc.NAdam(weights(), betas=(half, 0.9)),
        lambda: oc.radam(0.1, b2=half),
        lambda: oc.Adam(np.ones((3, 3, 3), complex), lr=half).step(np.ones((3, 3, 3), complex)),
        lambda: oc.Adam(torch.ones(3, 1, 1), lr=half).step(torch.ones(3, 1, 1)),
    ):
        with pytest.raises(TypeError, match="array"):
            attempt()
    with pytest.raises(ValueError, match="is an array"):
        oc.lr_scheduler.StepLR(oc.SGD(weights(), half), 1)


@pytest.mark.parametrize("fused", [True, False])
def test_an_edit_in_place_is_checked(fused):
    params, b1 = weights(), column(0.1, 0.2, 0.3)
    optimizer = oc.Adam(params, betas=[b1, 0.9], fused=fused)
    before = copy.deepcopy(trained(optimizer, params))
    b1[1] = 1
    with pytest.raises(ValueError, match=r"each element of betas\[0\] must be a number in"):
        optimizer.step(GRADS[0])
    np.testing.assert_equal(params, before)
    b1[1] = 0.5
    optimizer.step(GRADS[0])
    assert optimizer.steps == len(GRADS) + 1


@pytest.mark.parametrize("how", ["assigned", "scheduled", "overridden", "ready"])
def test_new_values_need_no_new_trace(how):
    def rate(step):
        return column(0.1, 0.2, 0.3) / (1 + step)

    params = weights()
    optimizer = {
        "assigned": lambda: oc.SGD(params, rate(0), fused=True),
        "scheduled": lambda: oc.SGD(params, rate, fused=True),
        "overridden": lambda: oc.SGD(params, overrides={"*": {"lr": rate, "lr_scale": 1.0}}),
        "ready": lambda: oc.Optimizer(params, oc.sgd(rate), fused=True),
    }[how]()
    for step, grads in enumerate(GRADS):
        if how == "assigned":
            optimizer.lr = rate(step)
        optimizer.step(grads)
    moves = [sum(rate(t) * grads[i] for t, grads in enumerate(GRADS)) for i in range(2)]
    assert_close(params, [w - move for w, move in zip(WEIGHTS, moves, strict=True)])
    assert optimizer._stepper.cache.traces == 1
    calls = optimizer.step_info().library_calls
    assert sum(calls.values()) == (how == "ready")  # The schedule itself.


@pytest.mark.parametrize("first_rate", [0.1, column(0.1, 0.2, 0.3)])
def test_a_run_resumes_with_the_arrays_that_it_had(first_rate, tmp_path):
    def start():
        params, betas = weights(), (column(0.1, 0.2, 0.3).astype(np.float32), 0.9)
        return oc.AdamW(params, first_rate, betas, fused=True), params

    optimizer, params = start()
    trained(optimizer, params)
    optimizer.lr = column(0.3, 0.01, 0.2)
    optimizer.param_groups[0]["betas"][0][1] = 0.7
    oc.save(tmp_path / "run", optimizer)
    copied = pickle.loads(pickle.dumps((optimizer, params)))
    loaded, own = start()
    trained(loaded, own, GRADS[:1])
    oc.load(tmp_path / "run", loaded)
    trained(optimizer, params)
    np.testing.assert_equal(trained(loaded, own), params)
    np.testing.assert_equal(trained(*copied), params)
