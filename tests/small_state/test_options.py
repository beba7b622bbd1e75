"""`state_dtype` and `stochastic_rounding` among the other options."""

import copy
import pickle

import array_api_strict
import ml_dtypes
import numpy as np
import pytest

import optimcore as oc

SHAPES = {"a": (65, 70), "b": (4096,), "bias": (70,)}
BFLOAT16 = ml_dtypes.bfloat16
BYTES = {None: 4, "bfloat16": 2, "int8": 1}


def draw(seed, dtype="float32", shapes=SHAPES):
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal(shape).astype(dtype) for name, shape in shapes.items()}


def in_groups(params, **entries):
    rest = {name: x for name, x in params.items() if name != "a"}
    return [{"params": {"a": params["a"]}, **entries}, {"params": rest}]


def step(optimizer, seed=1, **keywords):
    grads = draw(seed)
    is_grouped = len(optimizer.param_groups) > 1
    optimizer.step([x["params"] for x in in_groups(grads)] if is_grouped else grads, **keywords)


def widths(optimizer):
    """The bytes of an element of the largest arrays that are kept for "a", and for "b"."""
    held = optimizer._stepper.current_state().arrays
    return tuple(max(x.itemsize for x in held if x.shape == SHAPES[name]) for name in "ab")


def bits(tree):
    return [np.asarray(leaf).tobytes() for leaf in oc.tree.leaves(tree)]


def assert_alike(ours, theirs, start):
    """A last bit may differ between kernels and NumPy, and so a rare code rounds the other way."""
    for name in start:
        x, y, first = (np.asarray(tree[name], "float64") for tree in (ours, theirs, start))
        assert np.linalg.norm(x - y) <= 0.01 * np.linalg.norm(y - first)


WAYS = {
    "option": lambda p, x: oc.Adam(in_groups(p, state_dtype=None), state_dtype=x),
    "group": lambda p, x: oc.Adam(in_groups(p, state_dtype=x)),
    "override": lambda p, x: oc.Adam(p, overrides={"a": {"state_dtype": x}}),
    "ready": lambda p, x: oc.Optimizer(p, oc.adam(0.1), overrides={"a": {"state_dtype": x}}),
    "but": lambda p, x: oc.Adam(p, state_dtype=x, overrides={"b*": {"state_dtype": None}}),
}


@pytest.mark.parametrize("dtype", ["int8", BFLOAT16])
@pytest.mark.parametrize("way", WAYS)
def test_groups_and_overrides_set_it_for_their_own(way, dtype):
    optimizer = WAYS[way](draw(0), dtype)
    optimizer.fused = False
    step(optimizer)
    width = np.dtype(dtype).itemsize
    assert widths(optimizer) == ((4, width) if way == "option" else (width, 4))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("value", ["int4", "float32", 8, True, ["int8"]])
def test_an_invalid_value_is_refused(way, value):
    with pytest.raises(ValueError, match="state_dtype must be None, 'bfloat16' or 'int8'"):
        WAYS[way](draw(0), value)


def test_assignments_take_effect():
    optimizer = oc.Adam(in_groups(draw(0)), fused=False)
    step(optimizer)
    optimizer.state_dtype = "int8"
    assert widths(optimizer) == (1, 1)
    group = optimizer.param_groups[0]
    for dtype, width in BYTES.items():
        group["state_dtype"] = dtype
        step(optimizer)
        assert widths(optimizer) == (width, 1)
    with pytest.raises(ValueError, match="state_dtype must be"):
        group["state_dtype"] = "int4"
    del group["state_dtype"]
    optimizer.state_dtype = "bfloat16"
    assert widths(optimizer) == (2, 2)


@pytest.mark.parametrize("way", WAYS)
def test_copies_and_checkpoints_go_on_bit_for_bit(way, tmp_path):
    first, loaded = ((WAYS[way](p, "int8"), p) for p in (draw(0), draw(5)))
    first[0].fused = loaded[0].fused = False
    step(first[0])
    oc.save(tmp_path / "run", first[0])
    oc.load(tmp_path / "run", loaded[0])
    for optimizer, params in [
        first,
        loaded,
        copy.deepcopy(first),
        pickle.loads(pickle.dumps(first)),
    ]:
        step(optimizer, 2)
        assert bits(params) == bits(first[1])


def test_only_an_assigned_value_comes_from_the_file(tmp_path):
    def resumed(**options):
        oc.save(tmp_path / "run", first)
        other = oc.Adam(in_groups(draw(0, BFLOAT16)), **options)
        oc.load(tmp_path / "run", other)
        return other

    first = oc.Adam(in_groups(draw(0, BFLOAT16)), state_dtype="int8", fused=False)
    step(first)
    assert widths(resumed(state_dtype="bfloat16", stochastic_rounding=True)) == (2, 2)
    first.stochastic_rounding = True
    assert widths(resumed()) == (4, 4)
    first.state_dtype, first.param_groups[0]["state_dtype"] = "bfloat16", "int8"
    other = resumed()
    assert (widths(other), other.stochastic_rounding) == ((1, 2), True)
    first.stochastic_rounding = False
    assert not resumed(stochastic_rounding=True).stochastic_rounding
    oc.save(tmp_path / "run", oc.Adam(in_groups(draw(0, BFLOAT16)), stochastic_rounding=True))
    oc.load(tmp_path / "run", other := oc.Adam(in_groups(draw(0, BFLOAT16))))
    assert not other.stochastic_rounding


def averaging(make):
    def update(grads, state, params=None):
        state = oc.tree.map(lambda m, g: 0.9 * m + 0.1 * g, state, grads)
        return oc.tree.map(lambda m: -m, state), state

    return oc.GradientTransformation(make, update)


NO_MOMENTS = {
    "option": lambda p: oc.SGD(p, state_dtype="int8"),
    "complex": lambda p: oc.SGD(draw(0, "complex64"), state_dtype="int8"),
    "group": lambda p: oc.SGD(in_groups(p, momentum=0.0, state_dtype="int8"), momentum=0.9),
    "override": lambda p: oc.SGD(
        p, momentum=0.9, overrides={"a": {"momentum": 0.0, "state_dtype": "int8"}}
    ),
    "unmarked": lambda p: oc.Optimizer(p, averaging(oc.tree.zeros_like), state_dtype="int8"),
    "lost": lambda p: oc.Optimizer(
        p, averaging(lambda x: oc.tree.map(np.abs, oc.moments_like(x))), state_dtype="int8"
    ),
}


@pytest.mark.parametrize("case", NO_MOMENTS)
def test_a_rule_without_moments_is_refused(case):
    with pytest.raises(ValueError, match=r"state_dtype.*oc\.moments_like"):
        NO_MOMENTS[case](draw(0))


def test_one_moment_is_enough_whatever_its_parameter():
    for params in (np.ones(3), np.ones(()), np.ones(5000, "complex64"), [oc.Param(None)]):
        assert oc.Adam(params, state_dtype="int8").state_dtype == "int8"
    oc.SGD(in_groups(draw(0), momentum=0.9), state_dtype="int8")
    oc.SGD(in_groups(draw(0), state_dtype="int8"), overrides={"*a": {"momentum": 0.9}})


def test_a_refused_assignment_changes_nothing():
    optimizer = oc.SGD(in_groups(draw(0)), lr=0.5, fused=False)
    step(optimizer)
    before, group = repr(optimizer.state_dict()), optimizer.param_groups[0]
    for assign in (
        lambda: setattr(optimizer, "state_dtype", "int8"),
        lambda: group.update(state_dtype="int8", lr=0.1),
        lambda: optimizer.add_param_group({"params": np.ones(3), "state_dtype": "int8"}),
    ):
        with pytest.raises(ValueError, match="moments_like"):
            assign()
        assert (repr(optimizer.state_dict()), optimizer.state_dtype) == (before, None)
    group.update(state_dtype="int8", momentum=0.9)
    step(optimizer)
    group["momentum"] = 0.0  # As a schedule might.
    step(optimizer)
    assert optimizer.steps == 3


def test_a_rule_keeps_its_own_argument_named_state_dtype():
    def sizes(optimizer):
        step(optimizer)
        return sorted(x.itemsize for x in optimizer._stepper.state.arrays if x.shape == (65, 70))

    def make(params=None, arguments=None, **options):
        rule = oc.contrib.schedule_free_adamw
        return oc.Optimizer(params or draw(0), rule, arguments, fused=False, **options)

    own = {"state_dtype": "bfloat16"}
    assert sizes(make(arguments=own)) == sizes(make(in_groups(draw(0), **own))) == [2, 4]
    assert sizes(make(overrides={"a": own})) == [2, 4]
    both = make(arguments=own, state_dtype="int8")
    assert sizes(both) == [1, 2]
    with pytest.raises(TypeError, match="both an option"):
        both.state_dtype = None
    optimizer = make()
    with pytest.raises(TypeError, match="has no effect"):
        optimizer.state_dtype = "int8"
    with pytest.raises((TypeError, ValueError), match="int8"):
        optimizer.param_groups[0]["state_dtype"] = "int8"
    optimizer.param_groups[0]["state_dtype"] = "bfloat16"
    assert sizes(optimizer) == [2, 4]


@pytest.mark.parametrize("options", [{"state_dtype": "int8"}, {"stochastic_rounding": True}])
def test_a_library_without_bit_views_is_refused(options):
    with pytest.raises(TypeError, match=f"{next(iter(options))} needs the bits.*array_api_strict"):
        oc.Adam(array_api_strict.ones(3), **options)


@pytest.mark.parametrize("state_dtype", ["int8", "bfloat16"])
@pytest.mark.parametrize("library", ["jax.numpy", "mlx.core", "torch"])
def test_other_libraries_step_as_numpy_does(library, state_dtype):
    xp = pytest.importorskip(library)
    convert = xp.asarray if hasattr(xp, "asarray") else xp.array

    def narrow(x):
        return convert(x).to(xp.bfloat16) if library == "torch" else convert(x).astype(xp.bfloat16)

    shapes = {"a": SHAPES["a"]}
    start = draw(0, BFLOAT16, shapes)
    ours, theirs = copy.deepcopy(start), oc.Param(narrow(start["a"].astype("float32")))
    options = {"lr": 0.1, "state_dtype": state_dtype, "stochastic_rounding": True, "fused": False}
    reference, optimizer = oc.Adam(ours, **options), oc.Adam([theirs], **options)
    for seed in (1, 2, 3):
        grads = draw(seed, BFLOAT16, shapes)
        reference.step(grads)
        optimizer.step([narrow(grads["a"].astype("float32"))])
    assert_alike({"a": theirs.data.tolist()}, ours, start)


SMALLEST = {"state_dtype": "int8", "stochastic_rounding": True}
OTHERS = {
    "clipping": {"clip_norm": 1.0, "clip_value": 0.5, "average_decay": 0.9},
    "windows": {"update_every": 2, "loss_scale": "dynamic"},
    "skipping": {"skip_nonfinite": True, "loss_scale": 4.0, "state_dtype": "bfloat16"},
    "overrides": {"overrides": {"b": {"state_dtype": "bfloat16", "lr_scale": 2.0}}},
    "groups": {"check_finite": False},
}


@pytest.mark.parametrize("name", OTHERS)
def test_fused_equals_eager_with_other_options(name):
    def run(**options):
        params = draw(0, BFLOAT16)
        given = in_groups(params, state_dtype="bfloat16") if name == "groups" else params
        optimizer = oc.AdamW(given, lr=0.1, **SMALLEST | OTHERS[name] | options)
        for seed in range(1, 7):
            step(optimizer, seed, weight=seed if name == "windows" else None)
        return params

    fused, start = run(fused=True), draw(0, BFLOAT16)
    assert_alike(fused, run(fused=False), start)
    exact = run(fused=False, state_dtype=None, stochastic_rounding=False)
    error, moved = ((x["a"].astype(float) - exact["a"].astype(float)) for x in (fused, start))
    assert np.linalg.norm(error) < 0.1 * np.linalg.norm(moved)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("skips", [True, False])
def test_a_nan_leaves_no_mark(skips, fused):
    def run(has_nan):
        params = draw(0, BFLOAT16)
        optimizer = oc.Adam(params, lr=0.1, skip_nonfinite=skips, fused=fused, **SMALLEST)
        step(optimizer)
        bad = draw(2) | {"bias": np.full(70, np.nan, "float32")}
        if has_nan and skips:
            optimizer.step(bad)
        elif has_nan:
            with pytest.raises(ValueError, match="bias"):
                optimizer.step(bad)
        step(optimizer, 3)
        return bits(params)

    assert run(True) == run(False)


@pytest.mark.parametrize("fused", [True, False])
def test_frozen_and_absent_parameters_stay(fused):
    params = draw(0, BFLOAT16)
    optimizer = oc.Adam(params, lr=0.1, fused=fused, **SMALLEST)
    optimizer.step(draw(1) | {"a": None})
    assert bits(params["a"]) == bits(draw(0, BFLOAT16)["a"])
    step(optimizer, 2)
    before = bits((params["a"], optimizer.state["a"]))
    optimizer.step(draw(3) | {"a": None})
    assert (bits((params["a"], optimizer.state["a"])), widths(optimizer)) == (before, (1, 1))


def test_many_equal_tensors_are_traced_once(monkeypatch):
    from optimcore.optimizers.state import codes

    shapes = {f"w{i}": (4100,) for i in range(20)}
    calls, decode = [], codes.decode
    monkeypatch.setattr(codes, "decode", lambda x: calls.append(x) or decode(x))
    results = []
    for fused in (False, True):
        calls.clear()
        results.append(draw(0, BFLOAT16, shapes))
        optimizer = oc.Adam(results[-1], lr=0.1, clip_norm=1.0, fused=fused, **SMALLEST)
        for seed in (1, 2, 3):
            optimizer.step(draw(seed, BFLOAT16, shapes))
    assert 0 < len(calls) < len(shapes)
    assert_alike(*results, draw(0, BFLOAT16, shapes))


def test_a_users_rule_fuses():
    results = draw(0), draw(0)
    for params, fused in zip(results, (True, False), strict=True):
        rule = averaging(lambda x: oc.moments_like(x))
        optimizer = oc.Optimizer(params, rule, state_dtype="int8", fused=fused)
        for seed in (1, 2, 3):
            step(optimizer, seed)
        assert widths(optimizer) == (1, 1)
    assert_alike(*results, draw(0))


def rows(seed):
    rng = np.random.default_rng(seed)
    return oc.Rows(rng.choice(40, 9, replace=False), rng.standard_normal((9, 70), "float32"))


def test_int8_cannot_be_lazy():
    table = {"a": draw(0)["a"]}
    for make in (
        lambda: oc.Adam(table, lazy=True, state_dtype="int8"),
        lambda: oc.SparseAdam(table, state_dtype="int8"),
        lambda: oc.Adam(table, state_dtype="int8", overrides={"a": {"lazy": True}}),
        lambda: setattr(oc.Adam(table, lazy=True), "state_dtype", "int8"),
    ):
        with pytest.raises(ValueError, match="'a' cannot be lazy with state_dtype='int8'"):
            make()
    oc.Adam(draw(0), state_dtype="int8", overrides={"a": {"lazy": True, "state_dtype": None}})


@pytest.mark.parametrize("kind", [oc.Adam, oc.Adagrad])
def test_with_int8_a_sparse_gradient_steps_as_its_dense_form(kind):
    results = []
    for fused, is_sparse in [(True, True), (False, True), (False, False)]:
        results.append({"a": draw(0)["a"]})
        optimizer = kind(results[-1], lr=0.1, state_dtype="int8", fused=fused)
        for given in map(rows, (1, 2, 3)):
            dense = np.zeros(SHAPES["a"], "float32")
            dense[given.indices] = given.values
            optimizer.step({"a": given if is_sparse else dense})
    assert bits(results[1]) == bits(results[2])
    assert_alike(*results[:2], {"a": draw(0)["a"]})


def test_16_bits_cost_only_the_listed_rows():
    start, results = {"a": draw(0, BFLOAT16)["a"]}, []
    for fused in (False, True):
        results.append(copy.deepcopy(start))
        options = {"state_dtype": "bfloat16", "stochastic_rounding": True, "fused": fused}
        optimizer = oc.AdamW(results[-1], lr=0.1, lazy=True, **options)
        for seed in (1, 2, 3):
            optimizer.step({"a": rows(seed)})
        assert bits(results[-1]["a"][40:]) == bits(start["a"][40:])
    assert_alike(*results, start)
    info = optimizer.step_info()
    assert (info.bytes_per_element, info.library_calls) == (0, {})
