"""What holds in every framework."""

import numpy as np
import pytest

import optimcore as oc
from tests.hosts.frameworks import ALL, WITH_GRAD

every_framework = pytest.mark.parametrize("framework", ALL)
with_grad = pytest.mark.parametrize("framework", WITH_GRAD)


def assert_close(found, expected):
    # JAX and DeZero's biases are float32.
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


@every_framework
def test_the_loss_falls(framework):
    run = framework(0)
    optimizer = oc.Adam(run.given, lr=0.1, fused=run.fused)
    losses = [run.step(optimizer) for _ in range(60)]
    assert losses[-1] < losses[0] / 30


@every_framework
@pytest.mark.parametrize("eager", [False, True])
def test_steps_are_adams(framework, eager):
    run = framework(0)
    optimizer = oc.Adam(run.given, lr=0.1, fused=False if eager else run.fused)
    expected, m, v = run.values(), 0, 0
    for t in range(1, 5):
        run.backward()
        g = run.gradients().astype(np.float64)
        optimizer.step(getattr(run, "grads", None))
        assert np.array_equal(run.gradients(), g)
        optimizer.zero_grad()
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        expected = expected - 0.1 * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
        assert_close(run.values(), expected)


@every_framework
def test_a_run_resumes_exactly_in_the_middle_of_a_window(framework, tmp_path):
    first, second = framework(0), framework(1)
    options = {"lr": 0.1, "update_every": 2, "average_decay": 0.5, "fused": first.fused}
    saved, loaded = oc.AdamW(first.given, **options), oc.AdamW(second.given, **options)
    for _ in range(3):
        first.step(saved)
    oc.save(tmp_path / "run", saved)
    oc.load(tmp_path / "run", loaded)
    assert [first.step(saved) for _ in range(3)] == [second.step(loaded) for _ in range(3)]
    assert np.array_equal(first.values(), second.values())
    with saved.averaged(), loaded.averaged():
        assert np.array_equal(first.values(), second.values())


@every_framework
def test_the_average_is_swapped_in_and_out(framework):
    run = framework(0)
    optimizer = oc.SGD(run.given, lr=0.1, average_decay=0.5, fused=run.fused)
    run.step(optimizer)
    earlier = run.values()
    run.step(optimizer)
    trained = run.values()
    with optimizer.averaged():
        assert_close(run.values(), (0.5 * earlier + trained) / 1.5)
    assert np.array_equal(run.values(), trained)


@with_grad
def test_a_line_search_finds_a_minimum(framework):
    run = framework(0)
    optimizer = oc.LBFGS(run.given, max_iter=10, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        return run.backward()

    before = optimizer.step(closure)
    assert closure() < before / 10


@with_grad
@pytest.mark.parametrize("set_to_none", [True, False])
def test_zero_grad_lets_the_next_backward_start_afresh(framework, set_to_none):
    run = framework(0)
    optimizer = oc.SGD(run.given, lr=0.1)
    run.backward()
    once = run.gradients()
    optimizer.zero_grad(set_to_none)
    if set_to_none:
        assert all(p.grad is run.cleared for p in run.parameters)
    else:
        assert not any(p.grad is not None and run.gradient(p).any() for p in run.parameters)
    run.backward()
    assert np.array_equal(run.gradients(), once)


@with_grad
def test_clip_grad_norm(framework):
    run = framework(0)
    run.backward()
    before = run.gradients()
    norm = np.linalg.norm(before)
    assert_close(oc.clip_grad_norm_(run.given, 0.1), norm)
    assert_close(run.gradients(), before * 0.1 / (norm + 1e-6))


@with_grad
def test_clip_grad_value(framework):
    run = framework(0)
    run.backward()
    before = run.gradients()
    oc.clip_grad_value_(run.given, 0.125)
    assert abs(before).max() > 0.125
    assert np.array_equal(run.gradients(), before.clip(-0.125, 0.125))
