"""neunet's eight optimizers, against their formulas worked in plain NumPy."""

import numpy as np
import pytest

import optimcore as oc
from optimcore.compat import neunet

ADAM = {"betas": (0.9, 0.999), "eps": 1e-8}
DEFAULTS = {
    "SGD": {"lr": 0.01},
    "Momentum": {"lr": 0.01, "momentum": 0.9},
    "Adam": {"lr": 0.01, **ADAM},
    "RMSprop": {"lr": 0.01, "alpha": 0.99, "eps": 1e-8},
    "Adagrad": {"lr": 0.01, "eps": 1e-8},
    "Adadelta": {"lr": 1.0, "rho": 0.9, "eps": 1e-6},
    "Adamax": {"lr": 0.002, **ADAM},
    "NAdam": {"lr": 0.002, **ADAM},
}
LATER = {"lr": 0.3, "momentum": 0.5, "betas": (0.6, 0.7), "eps": 0.1, "alpha": 0.8, "rho": 0.4}
every_class = pytest.mark.parametrize("name", DEFAULTS)


class Parameter:
    """As neunet's: no name, no hash, and `==` by element."""

    __hash__ = None

    def __init__(self, data):
        self.data, self.grad, self.xp = data, None, np

    def __eq__(self, other):
        return self.data == other.data


def worked(name, g, m, v, t, lr, betas=(0, 0), eps=0, momentum=0, alpha=0, rho=0):
    """Return what is taken from the parameter, and the two slots."""
    b1, b2 = betas
    if name == "SGD":
        return lr * g, m, v
    if name == "Momentum":
        m = momentum * m + (1 - momentum) * g
        return lr * m, m, v
    if name in ("RMSprop", "Adagrad"):
        v = v + g**2 if name == "Adagrad" else alpha * v + (1 - alpha) * g**2
        return lr * g / (np.sqrt(v) + eps), m, v
    if name == "Adadelta":
        v = rho * v + (1 - rho) * g**2
        step = np.sqrt(m + eps) / np.sqrt(v + eps) * g
        return step, rho * m + (1 - rho) * step**2, v
    m = b1 * m + (1 - b1) * g
    if name == "Adamax":
        v = np.maximum(b2 * v, abs(g))
        return lr * m / (1 - b1**t) / (v + eps), m, v
    v = b2 * v + (1 - b2) * g**2
    numerator = m + (1 - b1) * g if name == "NAdam" else m
    return lr * numerator / (1 - b1**t) / (np.sqrt(v / (1 - b2**t)) + eps), m, v


def model():
    return [Parameter(np.linspace(-1, i, 6).reshape(2, 3)) for i in range(3)]


def backward(params, t):
    """Transposed gradients with a zero. The second comes late and then pauses; the last, never."""
    grads = np.random.default_rng(t).normal(size=(2, 3, 2))
    grads[:, 0, 0] = 0
    params[0].grad, params[1].grad = grads[0].T, grads[1].T if t in (3, 4, 6) else None


def test_these_are_all_of_the_classes():
    assert set(neunet.__all__) == set(DEFAULTS)


@every_class
@pytest.mark.parametrize("fused", [True, False])
def test_steps_follow_the_formula(name, fused):
    params, settings = model(), DEFAULTS[name]
    opt = getattr(neunet, name)([*params, params[0]], fused=fused)
    expected, slots = [p.data.copy() for p in params], [(0, 0)] * 3
    for t in range(1, 8):
        if t == 5:
            settings = {key: LATER[key] for key in settings}
            for key, value in settings.items():
                setattr(opt, key, value)
            params[0].data = params[0].data.copy()
        assert {key: getattr(opt, key) for key in settings} == settings
        backward(params, t)
        opt.step()
        for i, p in enumerate(params):
            if p.grad is not None:
                step, *slots[i] = worked(name, p.grad, *slots[i], t, **settings)
                expected[i] -= step
            np.testing.assert_allclose(p.data, expected[i], rtol=1e-12, atol=1e-14)
    assert opt.t == 7
    assert list(map(id, opt.params)) == list(map(id, params))


def test_the_first_step_of_nadam_is_twice_the_rate():
    p = Parameter(np.zeros(2, np.float32))
    p.grad = np.array([3, -0.5], np.float32)
    neunet.NAdam([p], fused=True).step()
    np.testing.assert_allclose(p.data, np.float32([-0.004, 0.004]), rtol=1e-6, strict=True)


@every_class
def test_zero_grad_leaves_zeros_only_in_momentum(name):
    params = model()
    backward(params, 1)
    getattr(neunet, name)(params).zero_grad()
    assert np.array_equal(params[0].grad, np.zeros((2, 3)) if name == "Momentum" else None)
    assert params[2].grad is None


@every_class
def test_a_bad_assignment_changes_nothing(name):
    opt = getattr(neunet, name)(model())
    for key, value in DEFAULTS[name].items():
        with pytest.raises(ValueError, match=key):
            setattr(opt, key, (0.9, 1.0) if key == "betas" else -1.0)
        assert getattr(opt, key) == value


@every_class
def test_a_checkpoint_resumes_bit_for_bit(name, tmp_path):
    runs = [getattr(neunet, name)(model(), lr=lr, clip_norm=1.0) for lr in (0.1, 0.7)]
    for t in range(1, 7):
        if t == 4:
            oc.save(tmp_path / "run", runs[0])
            oc.load(tmp_path / "run", runs[1])
        for opt in runs[: 1 + (t >= 4)]:
            backward(opt.params, t)
            opt.step()
    np.testing.assert_array_equal(*([p.data for p in opt.params] for opt in runs))


def test_a_checkpoint_of_pytorchs_namesake_is_refused():
    with pytest.raises(ValueError, match=r"neunet\.NAdam"):
        neunet.NAdam(model()).load_state_dict(oc.NAdam(model()).state_dict())
