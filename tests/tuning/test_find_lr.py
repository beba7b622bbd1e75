"""`find_lr`: what it suggests trains, and the run does not notice that it was called."""

import inspect
import pickle
import signal

import numpy as np
import pytest

import optimcore as oc


def regression(scale=1.0, size=1.0, offset=0.0):
    """Least squares in noisy batches, with inputs of this `scale` and a solution of this `size`."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((512, 8)) * scale
    y = x @ (rng.standard_normal((8, 2)) * size) + rng.standard_normal((512, 2)) * scale * size / 20

    def closure(params, count=32):
        rows = rng.choice(512, count, replace=False)
        error = x[rows] @ params["w"] - y[rows]
        return (error**2).mean() + offset, {"w": x[rows].T @ error / count}

    return {"w": np.zeros((8, 2))}, closure


def bowl(params):
    leaves = oc.tree.leaves(params)
    return sum(((x - 3) ** 2).sum() for x in leaves), oc.tree.map(lambda x: 2 * (x - 3), params)


def start():
    return {"w": np.arange(12.0).reshape(3, 4) / 7, "v": np.eye(2)}


@pytest.mark.parametrize(
    ("kind", "scale", "size", "offset"),
    [
        (oc.SGD, 1.0, 1.0, 0.0),
        (oc.SGD, 100.0, 1.0, 0.0),
        (oc.SGD, 1.0, 1.0, -50.0),
        (oc.Adam, 1.0, 1e-3, 0.0),
        (oc.Adam, 1e-2, 10.0, 0.0),
    ],
)
def test_the_suggestion_trains(kind, scale, size, offset):
    params, closure = regression(scale, size, offset)
    opt, first = kind(params), closure(params, 512)[0] - offset
    opt.lr = oc.find_lr(opt, closure).suggestion
    for _ in range(200):
        opt.step(closure)
    assert closure(params, 512)[0] - offset < first / 50


def test_the_losses_are_those_of_a_loop_until_it_diverges():
    found = oc.find_lr(oc.SGD(start(), lr=oc.linear_schedule(0.0, 1.0, 10)), bowl, stop=1e3)
    assert found.diverged and found.losses[-4] < 4 * found.losses[0] < found.losses[-2]
    np.testing.assert_array_equal(found.rates, np.geomspace(1e-7, 1e3, 100)[: len(found.rates)])
    factors = np.cumprod([1, *(1 - 2 * found.rates[:-1]) ** 2])
    np.testing.assert_allclose(found.losses, bowl(start())[0] * factors, rtol=1e-6)


@pytest.mark.parametrize("spoiled", ["loss", "gradient"])
@pytest.mark.parametrize("options", [{}, {"check_finite": False}, {"loss_scale": "dynamic"}])
def test_a_nan_ends_it(spoiled, options):
    def closure(params):
        loss, grads = bowl(params)
        bad = np.nan if loss < 50 else 1.0
        factor = opt.loss_scale * (bad if spoiled == "gradient" else 1)
        return loss * (bad if spoiled == "loss" else 1), oc.tree.map(lambda g: g * factor, grads)

    opt = oc.SGD(start(), **options)
    found = oc.find_lr(opt, closure)
    assert found.diverged and np.isfinite(found.losses).all() and found.rates[-1] < 0.1


CLASSES = [x for x in map(oc.__getattr__, oc.__all__) if inspect.isclass(x) and hasattr(x, "rule")]


@pytest.mark.parametrize("kind", CLASSES, ids=lambda kind: kind.__name__)
def test_every_class_goes_on_as_if_it_had_not_been_called(kind):
    runs = []
    for searches in (False, True):
        params = start()
        opt = kind(params, lr=0.01, fused=False)
        opt.step(bowl)
        if searches:
            found = oc.find_lr(opt, bowl, start=1e-4, steps=12)
            assert found.losses.min() < found.losses[0] * 0.99
        opt.step(bowl)
        runs.append(pickle.dumps((oc.tree.leaves(params), opt.state_dict())))
    assert runs[0] == runs[1]


def interrupt():
    signal.raise_signal(signal.SIGINT)


@pytest.fixture
def ctrl_c_raises():
    """A job in the background starts with the signal ignored."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)


@pytest.mark.usefixtures("ctrl_c_raises")
@pytest.mark.parametrize("trouble", [None, interrupt, lambda: 1 / 0])
def test_a_run_in_mid_window_with_every_option_is_left_as_it_was(tmp_path, trouble):
    def run(searches):
        np.random.seed(0)
        w, mean, calls = oc.Param(np.ones(5, "float16")), np.zeros(5), []
        w.grad = gradient = np.zeros(5, "float32")
        options = {"update_every": 2, "loss_scale": "dynamic", "average_decay": 0.9}
        opt = oc.AdamW([w], lr=0.1, buffers={"mean": mean}, record_norms=True, **options)
        scheduler = oc.lr_scheduler.StepLR(opt, 1)

        def closure():
            calls.append(None)
            if searches and trouble and len(calls) == 12:
                trouble()
            error = w.data.astype("float32") - np.random.normal(3, 0.1, 5)
            mean[...] += error
            w.grad[...] = error * opt.loss_scale
            return (error**2).sum()

        for _ in range(3):
            opt.step(closure)
        scheduler.step()
        if searches and trouble:
            with pytest.raises((KeyboardInterrupt, ZeroDivisionError)):
                oc.find_lr(opt, closure)
        elif searches:
            assert oc.find_lr(opt, closure).suggestion
        assert w.grad is gradient
        seen = [gradient.tobytes(), dict(opt.norms), opt.step_info()]
        calls += [None] * 12
        for _ in range(4):
            opt.step(closure)
        oc.save(tmp_path / "run", opt)
        return seen, (tmp_path / "run").read_bytes()

    assert run(True) == run(False)


def test_a_pytorch_model_with_batch_norm_and_dropout():
    torch = pytest.importorskip("torch")

    def run(searches):
        torch.manual_seed(0)
        nn = torch.nn
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
        opt = oc.AdamW(model)

        def closure():
            opt.zero_grad()
            loss = (model(torch.randn(64, 4)) - 3).square().mean()
            loss.backward()
            return loss

        if searches:
            assert oc.find_lr(opt, closure, steps=50).suggestion
            assert all(p.grad is None for p in model.parameters())
        opt.step(closure)
        return [x.tolist() for x in model.state_dict().values()]

    assert run(True) == run(False)


def test_a_rule_that_remembers_outside_its_state_is_left_alone():
    class Counting:
        def __init__(self, lr):
            self.lr, self.count = lr, np.zeros(())

        def init(self, params):
            return ()

        def update(self, grads, state, params=None):
            self.count += 1
            return oc.tree.map(lambda g: -self.lr * g / self.count, grads), state

    runs = [start(), start()]
    for params in runs:
        opt = oc.Optimizer(params, Counting, {"lr": 0.1}, fused=False)
        opt.step(bowl)
        if params is runs[1]:
            oc.find_lr(opt, bowl, steps=5)
        opt.step(bowl)
    np.testing.assert_array_equal(runs[0]["w"], runs[1]["w"])


def test_groups_and_overrides_keep_their_ratios_in_a_warm_up():
    params, seen = {name: np.zeros(1) for name in "abcde"}, []
    groups = [
        {"params": {name: params[name] for name in "abc"}, "lr": lambda step: step * 0.1},
        {"params": {"d": params["d"]}, "lr": lambda step: step * 0.3},
        {"params": {"e": params["e"]}, "lr": 0.0},
    ]
    opt = oc.SGD(groups, overrides={"b": {"lr_scale": 0.5}, "c": {"lr": lambda step: step * 0.2}})

    def closure(trees):
        seen.append([-params[name][0] for name in "abcde"])
        return 1.0, oc.tree.map(np.ones_like, trees)

    oc.find_lr(opt, closure, start=1.0, stop=100.0, steps=3)
    np.testing.assert_allclose(seen, np.outer([0, 1, 11], [1, 0.5, 2, 3, 0]))
    assert set(opt.rates.values()) == {0.0}


def test_noise_alone_gets_no_suggestion():
    rng = np.random.default_rng(0)
    found = oc.find_lr(oc.SGD(np.ones(2)), lambda p: (rng.normal(5), np.zeros(2)))
    assert found.suggestion is None and "no suggestion" in repr(found)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"opt": oc.adam(0.1)}, "one of optimcore's optimizers"),
        ({"opt": oc.Optimizer(start(), oc.adam(0.1))}, r"Optimizer\(params, optimcore.adam, "),
        ({"opt": oc.SGD(np.ones(2), lr=np.ones(2))}, "cannot be an array"),
        ({"opt": oc.SGD([oc.Param(None)])}, "no data yet"),
        ({"closure": 3}, "must be a function"),
        ({"closure": lambda p: 1.0}, r"must return \(loss, grads\)"),
        ({"closure": lambda p: (np.ones(2), p)}, "one number"),
        ({"closure": lambda p: (np.nan, bowl(p)[1])}, "before any update"),
        ({"start": 0}, "start"),
        ({"start": 20.0}, "stop must be above"),
        ({"stop": np.inf}, "stop"),
        ({"steps": 1}, "steps"),
        ({"steps": 2.5}, "steps"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        oc.find_lr(**{"opt": oc.SGD(start()), "closure": bowl} | arguments)


def test_it_prints_and_plots():
    from matplotlib.figure import Figure

    found = oc.find_lr(oc.SGD(start()), bowl)
    assert repr(found).startswith(f"suggestion {found.suggestion:.2g};")
    assert repr(found).count("<- suggestion") == found._repr_html_().count("&lt;- suggestion") == 1
    ax = Figure().subplots()
    assert found.plot(ax) is ax and ax.get_xscale() == "log"
    np.testing.assert_array_equal(ax.lines[0].get_xydata().T, [found.rates, found.losses])
