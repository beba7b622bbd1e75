"""Small state is shown, saved, loaded and converted. To write the fixture anew, run this module."""

import copy
import inspect
import pickle
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import optree
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import optimcore as oc
from optimcore.compat import keras, neunet
from optimcore.optimizers.classes.base import PerParameterOptimizer
from optimcore.optimizers.state import codes, recoding
from optimcore.optimizers.state.stored import Stored

FILE = Path(__file__).with_name("version_2.safetensors")
SHAPES = {"w": (67, 71), "b": (5,)}
SMALL = ["int8", "bfloat16"]
CHANGES = [(a, b) for a in [None, *SMALL] for b in [None, *SMALL] if a != b]
MOMENTS = ("exp_avg", "exp_avg_sq")
BFLOAT16 = ml_dtypes.bfloat16


def arrays(seed, dtype=np.float32):
    random = np.random.default_rng(seed)
    return {name: random.normal(size=shape).astype(dtype) for name, shape in SHAPES.items()}


def train(optimizer, steps=2):
    for _ in range(steps):
        optimizer.step(arrays(optimizer.steps + 1))
    return optimizer


def adam(state_dtype, dtype=np.float32, fused=False, **options):
    return oc.AdamW(arrays(0, dtype), state_dtype=state_dtype, fused=fused, **options)


def weights(optimizer):
    return optimizer.param_groups[0]["params"]


def assert_same(ours, theirs):
    assert optree.tree_structure(ours) == optree.tree_structure(theirs)
    for a, b in zip(oc.tree.leaves(ours), oc.tree.leaves(theirs), strict=True):
        assert_array_equal(a, b, strict=True)


def assert_same_run(ours, theirs):
    assert_same(*([weights(x), x.state_dict()["state"]] for x in (ours, theirs)))


def rounded(values, state_dtype):
    if state_dtype == "int8":
        return codes.decode(codes.nearest(values, "int8"))
    return values.astype(state_dtype or "float32").astype("float32")


def assert_converted(optimizer, before, state_dtype):
    stored = optimizer.state_dict()["state"]["w"]
    for key in MOMENTS:
        assert stored[key].dtype == {"int8": "uint8", None: "float32"}.get(state_dtype, BFLOAT16)
        assert_array_equal(optimizer.state["w"][key], rounded(before["w"][key], state_dtype))
        assert_array_equal(optimizer.state["b"][key], before["b"][key])
    assert stored["step"] == before["w"]["step"]


def test_codes_have_the_key_of_their_moment():
    state = train(adam("int8")).state_dict()["state"]
    assert set(state["b"]) == {"step", *MOMENTS}
    assert set(state["w"]) == {"step", *MOMENTS, "exp_avg.scales", "exp_avg_sq.scales"}
    assert state["w"]["exp_avg.scales"].shape == (38,)


def test_owners_are_found_when_init_reads_the_arrays_itself():
    def init(params):
        return {"m": {name: oc.moments_like(x.reshape(x.shape)) for name, x in params.items()}}

    def update(grads, state, params=None):
        m = oc.tree.map(lambda m, g: 0.5 * m + g, state["m"], grads)
        return m, {"m": m}

    rule = oc.GradientTransformation(init, update)
    optimizer = train(oc.Optimizer(arrays(0), rule, state_dtype="int8"))
    before = optimizer.state_dict()["state"]["w"]
    assert set(before) == {"m", "m.scales"}
    optimizer.step(arrays(9) | {"w": None})
    assert_same(optimizer.state_dict()["state"]["w"], before)


def test_a_rule_keeps_its_own_bytes_and_scales():
    def init(params):
        own = {"values": np.arange(4096).astype(np.uint8), "values.scales": np.ones(3)}
        return own, oc.moments_like(params)

    rule = oc.GradientTransformation(init, lambda grads, state, params=None: (grads, state))
    saved = oc.Optimizer(arrays(0), rule, state_dtype="int8").state_dict()
    optimizer = oc.Optimizer(arrays(0), rule)
    optimizer.load_state_dict(saved)
    assert_same(optimizer.state[0], init({})[0])


@pytest.mark.parametrize("state_dtype", SMALL)
@pytest.mark.parametrize("steps", [0, 1])
def test_state_shows_values_that_refuse_a_write(state_dtype, steps):
    def moments(**options):
        plain = oc.Optimizer(arrays(0), oc.adagrad(0.1), fused=False, **options)
        own = oc.Adagrad(arrays(0), initial_accumulator_value=0.1, fused=False, **options)
        return train(plain, steps).state[0].sum_of_squares["w"], train(own, steps).state["w"]["sum"]

    for shown, exact in zip(moments(state_dtype=state_dtype), moments(), strict=True):
        assert shown.dtype == np.float32
        assert_allclose(shown, exact, rtol=0.17)  # Two roundings, of 1/26 and up to 1/8.
        with pytest.raises(ValueError, match="read-only"):
            shown[...] = 0


@pytest.mark.parametrize("state_dtype", SMALL)
def test_a_resume_is_bit_for_bit(state_dtype, tmp_path):
    def make():
        return adam(state_dtype, BFLOAT16, fused=True, stochastic_rounding=True)

    first, from_file, from_dict = train(make()), make(), make()
    oc.save(tmp_path / "run", first)
    oc.load(tmp_path / "run", from_file)
    from_dict.load_state_dict(first.state_dict())
    with oc.read(tmp_path / "run") as file:
        for name, weight in weights(from_dict).items():
            weight[...] = file.params[name]
    others = [from_file, from_dict, copy.deepcopy(first), pickle.loads(pickle.dumps(first))]
    train(first)
    for other in others:
        assert_same_run(train(other), first)


def test_files_and_pickles_are_small(tmp_path):
    w = np.zeros(2**18, np.float32)
    optimizer = oc.AdamW([w], state_dtype="int8", fused=False)
    optimizer.step([w + 1])
    oc.save(tmp_path / "run", optimizer)
    for size in ((tmp_path / "run").stat().st_size, len(pickle.dumps(optimizer))):
        assert 2 < (size - w.nbytes) / w.size < 2.1
    assert optimizer.step_info().state_bytes == 2 * (w.size + 4 * w.size // 128)


@pytest.mark.parametrize(("old", "new"), CHANGES)
def test_loading_and_assigning_convert(old, new, tmp_path):
    first, from_file, from_dict = train(adam(old)), adam(new), train(adam(new), 1)
    before = copy.deepcopy(dict(first.state))
    oc.save(tmp_path / "run", first)
    oc.load(tmp_path / "run", from_file)
    from_dict.load_state_dict(first.state_dict())
    first.state_dtype = new
    for optimizer in (from_file, from_dict, first):
        assert_converted(optimizer, before, new)
    assert_same_run(train(from_file), train(first))


@pytest.mark.parametrize("state_dtype", SMALL)
def test_a_moment_that_overflowed_does_not_replace_a_file(state_dtype, tmp_path):
    optimizer = train(adam(state_dtype))
    for _ in range(2):
        oc.save(tmp_path / "run", optimizer)
    saved = train(adam(None)).state_dict()
    saved["state"]["w"]["exp_avg_sq"][3, 4] = np.inf
    optimizer.load_state_dict(saved)
    with pytest.raises(ValueError, match=r"exp_avg_sq.* holds an infinity"):
        oc.save(tmp_path / "run", optimizer)


@pytest.mark.parametrize(("old", "new"), CHANGES)
def test_assigning_to_a_group_converts_only_its_moments(old, new):
    groups = [{"params": arrays(0), "state_dtype": old}, {"params": {"other": arrays(1)["w"]}}]
    optimizer = oc.AdamW(groups, state_dtype="int8", fused=False)
    optimizer.step([arrays(2), {"other": arrays(3)["w"]}])
    before, other = copy.deepcopy(dict(optimizer.state)), optimizer.state_dict()["state"]["other"]
    resumed = copy.deepcopy(optimizer)
    optimizer.param_groups[0]["state_dtype"] = new
    resumed.load_state_dict(optimizer.state_dict())
    for converted in (optimizer, resumed):
        assert_converted(converted, before, new)
        assert_same(converted.state_dict()["state"]["other"], other)


def test_a_moment_of_a_whole_group_converts():
    def make(state_dtype):
        return oc.Optimizer(arrays(0), oc.flatten(oc.adam(0.1)), state_dtype=state_dtype)

    small, full = train(make("int8")), make(None)
    assert "0.mu.scales" in small.state_dict()["shared"][0]
    full.load_state_dict(small.state_dict())
    assert_same(full.state, small.state)


def test_format_1_loads_into_codes():
    saved = train(adam(None)).state_dict()
    del saved["settings"]
    optimizer = adam("int8")
    optimizer.load_state_dict(saved | {"version": 1})
    assert_converted(optimizer, saved["state"], "int8")


@pytest.mark.parametrize("span", [(0, 200_003), (5, 130), (70_000, 199_999), (256, 256)])
def test_any_part_converts_as_the_whole_does(span):
    values = np.random.default_rng(0).normal(size=200_003).astype(np.float32)

    def stream(start, stop):
        return iter(np.array_split(values[start:stop], 7))

    whole = codes.nearest(values, "int8")
    for source in (values, Stored(values.shape, values.dtype, None, stream)):
        coded = recoding._encoded(source)
        blocks = [x // 128 for x in span]
        assert_array_equal(coded.codes.read(*span), whole.codes[slice(*span)])
        assert_array_equal(coded.scales.read(*blocks), whole.scales[slice(*blocks)])
        assert_array_equal(recoding._decoded(*coded).read(*span), codes.decode(whole)[slice(*span)])


DAMAGE = {
    "is missing": lambda entry, key: entry.pop(f"{key}.scales"),
    "with shape": lambda entry, key: entry.update({f"{key}.scales": np.zeros(3, np.int32)}),
    "of int32": lambda entry, key: entry.update({f"{key}.scales": np.zeros(38, np.float32)}),
    "be an array": lambda entry, key: entry.update({f"{key}.scales": None}),
    "value outside": lambda entry, key: entry[f"{key}.scales"].fill(-5000),
    "have uint8": lambda entry, key: entry.update({key: np.zeros(SHAPES["w"], np.float32)}),
}


@pytest.mark.parametrize("state_dtype", [None, *SMALL])
@pytest.mark.parametrize("message", DAMAGE)
def test_bad_scales_are_refused(state_dtype, message):
    saved, optimizer = train(adam("int8")).state_dict(), train(adam(state_dtype), 1)
    DAMAGE[message](saved["state"]["w"], "exp_avg_sq")
    with pytest.raises(ValueError, match=f"exp_avg_sq.* of parameter 'w' .*{message}"):
        optimizer.load_state_dict(saved)
    assert_same_run(optimizer, train(adam(state_dtype), 1))


@pytest.mark.parametrize("was_on", [False, True])
def test_residuals_follow_stochastic_rounding(was_on, tmp_path):
    first = train(adam(None, BFLOAT16, stochastic_rounding=was_on))
    resumed = train(adam(None, BFLOAT16, stochastic_rounding=not was_on), 1)
    oc.save(tmp_path / "run", first)
    oc.load(tmp_path / "run", resumed)
    first.stochastic_rounding = not was_on
    assert ("residual" in resumed.state["w"]) == was_on
    assert not np.any(resumed.state["w"].get("residual", 0))
    assert_same_run(train(resumed), train(first))


def test_a_lost_residual_is_still_refused():
    saved = train(adam(None, BFLOAT16)).state_dict()
    del saved["state"]["w"]["residual"]
    with pytest.raises(ValueError, match="'residual' of parameter 'w' is missing"):
        adam(None, BFLOAT16).load_state_dict(saved)


def test_the_average_is_swapped_in_and_out():
    optimizer = train(adam("int8", BFLOAT16, stochastic_rounding=True, average_decay=0.9, lr=0.1))
    w = weights(optimizer)["w"]
    trained = w.copy()
    with optimizer.averaged():
        assert_array_equal(w, optimizer.state["w"]["average"].astype(BFLOAT16))
        assert not np.array_equal(w, trained)
    assert_array_equal(w, trained)


@pytest.mark.parametrize("fused", [False, True])
def test_codes_outlast_a_missing_gradient_a_new_group_and_unfreezing(fused):
    optimizer = train(adam("int8", fused=fused))
    before = optimizer.state_dict()["state"]["w"]
    late = np.zeros(2**16, np.float32)
    optimizer.add_param_group({"params": {"late": late}})
    for gradient in (None, late + 1):
        optimizer.step([arrays(5) | {"w": None}, {"late": gradient}])
        assert_same(optimizer.state_dict()["state"]["w"], before)
    assert optimizer.state_dict()["state"]["late"]["exp_avg"].dtype == np.uint8
    assert_allclose(optimizer.state["late"]["exp_avg"], 0.1, rtol=1 / 8)


def test_what_was_written_to_a_frozen_parameter_is_converted():
    optimizer = adam(None)
    optimizer.state["w"]["exp_avg"][...] = 3
    optimizer.state_dtype = "int8"
    optimizer.step(arrays(1) | {"w": None})
    assert_array_equal(optimizer.state_dict()["state"]["w"]["exp_avg"].dtype, np.uint8)
    assert_array_equal(optimizer.state["w"]["exp_avg"], 3)


@pytest.mark.parametrize("state_dtype", SMALL)
def test_reset_gives_the_first_codes(state_dtype):
    optimizer = oc.Adagrad(arrays(0), initial_accumulator_value=0.5, state_dtype=state_dtype)
    first = optimizer.state_dict()["state"]["w"]
    train(optimizer).reset("w")
    assert_same(optimizer.state_dict()["state"]["w"], first)


def test_the_restart_keeps_loaded_codes_and_takes_the_weights_again():
    def make():
        return oc.Optimizer(arrays(0), oc.adagrad(0.1), state_dtype="int8", average_decay=0.9)

    saved, optimizer = make().state_dict(), make()
    saved["state"]["w"]["0.sum_of_squares.scales"] += 8  # One octave.
    doubled = 2 * optimizer.state[0].sum_of_squares["w"]
    optimizer.load_state_dict(saved)
    weights(optimizer)["w"][...] = 7
    assert_array_equal(optimizer.state[0].sum_of_squares["w"], doubled)
    assert_array_equal(optimizer.state_dict()["state"]["w"]["average"], 7)


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.complex64])
def test_moments_outlast_a_change_of_the_parameters_dtype(dtype):
    params = arrays(0)
    optimizer = train(oc.SGD(params, momentum=0.9, state_dtype="int8", fused=False))
    before = optimizer.state["w"]["momentum_buffer"]
    params["w"] = params["w"].astype(dtype)
    assert_array_equal(optimizer.state["w"]["momentum_buffer"], before)
    train(optimizer)


def peak_bytes(function):
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
@pytest.mark.parametrize("is_class", [True, False])
def test_no_temporary_has_the_size_of_a_tensor(dtype, is_class):
    def run(w, gradient):
        options = {"state_dtype": "int8", "stochastic_rounding": True, "fused": True}
        params = {"w": w, "b": w[:8].copy()}
        rule = () if is_class else (oc.adamw(0.1, mask={"w": True, "b": False}),)
        optimizer = (oc.AdamW if is_class else oc.Optimizer)(params, *rule, **options)
        for _ in range(3):
            optimizer.step({"w": gradient, "b": gradient[:8]})
        return optimizer

    run(*np.ones((2, 8192), dtype))  # It imports and compiles.
    w, gradient = np.ones((2, 2**23), dtype)
    optimizer, peak = peak_bytes(lambda: run(w, gradient))
    assert optimizer.step_info().state_bytes / w.size < 2.07
    assert peak / w.size < 2.4


def test_a_load_converts_piece_by_piece(tmp_path):
    w = np.ones(2**23, np.float32)
    full, small = (oc.SGD([w], momentum=0.9, state_dtype=x) for x in (None, "int8"))
    for optimizer in (full, small):
        optimizer.step([np.ones_like(w)])
    for saved, optimizer in ((full, small), (small, full)):
        oc.save(tmp_path / "run", saved)
        _, peak = peak_bytes(lambda: oc.load(tmp_path / "run", optimizer))  # noqa: B023
        assert peak < w.nbytes / 2


def test_no_class_takes_its_first_state_from_the_weights():
    found = [x for x in map(oc.__getattr__, oc.__all__) if inspect.isclass(x)]
    classes = [x for x in found if issubclass(x, oc.Optimizer) and hasattr(x, "rule")]
    assert sum(issubclass(x, PerParameterOptimizer) for x in classes) > 15
    for kind in classes:
        narrow, wide = (
            kind([np.full((3, 4), 2, x)]).state_dict() for x in (np.float16, np.float32)
        )
        del narrow["state"]["0"]["residual"]
        assert_same(*([x["state"], x["shared"]] for x in (narrow, wide)))


class Variable:
    def __init__(self, data):
        self.data, self.grad = data, None


@pytest.mark.parametrize("state_dtype", SMALL)
def test_keras_reads_and_sets_values(state_dtype):
    variable = Variable(arrays(0)["w"])
    full, small = (keras.Adam(state_dtype=x, fused=False) for x in (None, state_dtype))
    for seed, optimizer in enumerate((full, small)):
        optimizer.apply_gradients([(arrays(seed)["w"], variable)])
    small.set_weights(full.get_weights())
    assert small.get_slot_names() == ["m", "v"]
    for position, name in enumerate("mv", 1):
        expected = rounded(full.get_slot(variable, name), state_dtype)
        for values in (small.get_weights()[position], small.variables()[position]):
            assert_array_equal(values, expected, strict=True)
        with pytest.raises(ValueError, match="read-only"):
            small.get_slot(variable, name)[...] = 0


@pytest.mark.parametrize("state_dtype", SMALL)
def test_neunet_reads_and_sets_values(state_dtype):
    optimizer = neunet.Adam([Variable(x) for x in arrays(0).values()], state_dtype=state_dtype)
    values, m = arrays(1), optimizer.m
    m[0], optimizer.v = values["w"], [x**2 for x in values.values()]
    for shown in (m[0], optimizer.m[0]):
        assert_array_equal(shown, rounded(values["w"], state_dtype), strict=True)
    assert_array_equal(optimizer.v[0], rounded(values["w"] ** 2, state_dtype))
    with pytest.raises(ValueError, match="read-only"):
        optimizer.m[0] *= 2


@pytest.mark.parametrize("state_dtype", SMALL)
def test_a_run_moves_to_pytorch_and_back(state_dtype):
    torch = pytest.importorskip("torch")
    from optimcore.compat.torch import AdamW

    def make(kind=AdamW, values=None, **options):
        w = torch.nn.Parameter(torch.tensor(arrays(0)["w"]) if values is None else values.clone())
        return w, kind([w], **options)

    def step(w, optimizer, seed):
        w.grad = torch.tensor(arrays(seed)["w"])
        optimizer.step()

    w, ours = make(state_dtype=state_dtype, fused=True)
    on_numpy = oc.AdamW({"w": arrays(0)["w"]}, state_dtype=state_dtype, fused=True)
    for seed in (1, 2):
        step(w, ours, seed)
        on_numpy.step({"w": arrays(seed)["w"]})
    assert_array_equal(ours.state[w]["exp_avg"], on_numpy.state["w"]["exp_avg"])
    with pytest.raises(RuntimeError, match="Inplace update"):
        ours.state[w]["exp_avg"].zero_()

    v, theirs = make(torch.optim.AdamW)
    theirs.load_state_dict(ours.state_dict())
    assert set(theirs.state[v]) == {"step", *MOMENTS}
    assert all(torch.equal(theirs.state[v][key], ours.state[w][key]) for key in MOMENTS)
    resumed = [make(values=w.data, state_dtype=state_dtype) for _ in range(2)]
    for (_, optimizer), source in zip(resumed, (ours, theirs), strict=True):
        optimizer.load_state_dict(source.state_dict())
    for run in ((w, ours), *resumed):
        step(*run, 3)
        step(*run, 4)
        assert torch.equal(run[0], w)

    before = ours.state[w]["exp_avg"]
    ours.state_dtype = None
    assert torch.equal(ours.state[w]["exp_avg"], before)


GRADIENT = np.linspace(-1, 2, 4100, dtype=np.float32)


def fixture_run(**options):
    return oc.Adam({"w": np.zeros(4100, np.float16)}, **options)


def test_a_stored_file_of_codes_goes_on_loading():
    for state_dtype in (None, "int8"):
        optimizer = fixture_run(state_dtype=state_dtype)
        oc.load(FILE, optimizer)
        assert_allclose(optimizer.state["w"]["exp_avg"], 0.1 * GRADIENT, rtol=1 / 8)
        assert_allclose(optimizer.state["w"]["exp_avg_sq"], 0.001 * GRADIENT**2, rtol=1 / 8)


if __name__ == "__main__":
    run = fixture_run(state_dtype="int8", stochastic_rounding=True)
    run.step({"w": GRADIENT})
    oc.save(FILE, run)
