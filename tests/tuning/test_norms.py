"""`record_norms`: the norms are those that NumPy finds from the outside, and cost no pass."""

import copy
import pickle

import ml_dtypes
import numpy as np
import pytest

import optimcore as oc
from optimcore.fusion.protocol import ArrayPass

SHAPES = {"w": (67, 71), "b": (11,), "gain": (), "empty": (0, 3)}
both_ways = pytest.mark.parametrize("fused", [True, False])


def draw(seed, dtype="float32", shapes=SHAPES):
    rng = np.random.default_rng(seed)
    return {name: np.array(rng.standard_normal(shape), dtype) for name, shape in shapes.items()}


def wide(x):
    return np.array(x, "complex128")


def check_step(opt, params, grads, effective=None):
    before = oc.tree.map(wide, params)
    opt.step(grads)
    effective = {name: g for name, g in (effective or grads).items() if g is not None}
    assert opt.norms.keys() == effective.keys()
    for name, g in effective.items():
        after = wide(params[name])
        expected = [np.linalg.norm(x) for x in (wide(g), after - before[name], after)]
        grad, update, weight = opt.norms[name]
        np.testing.assert_allclose((grad, weight), expected[::2], rtol=1e-6, err_msg=name)
        # From the outside the update is seen only after the sum's rounding.
        rounding = float(np.finfo(params[name].dtype).eps) / 2 * weight
        assert abs(update - expected[1]) <= 1e-6 * update + rounding, name


MAKERS = {
    "adamw": oc.AdamW,
    "clipped": lambda p, **o: oc.SGD(p, lr=0.1, clip_norm=0.5, clip_value=0.1, **o),
    "int8": lambda p, **o: oc.Adam(p, state_dtype="int8", average_decay=0.9, **o),
    "overrides": lambda p, **o: oc.Lion(p, overrides={"b": {"lr_scale": 0.0}}, **o),
    "lines": lambda p, **o: oc.Optimizer(p, oc.adafactor(0.1, min_dim_size_to_factor=8), **o),
    "calls": oc.MuonAdamW,
}


@both_ways
@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_norms_are_right_and_change_no_step(make, fused):
    params, plain = draw(0), draw(0)
    params["w"] = np.asfortranarray(params["w"])
    plain["w"] = np.asfortranarray(plain["w"])
    opt, other = make(params, record_norms=True, fused=fused), make(plain, fused=fused)
    for step in range(3):
        grads = draw(step + 1) | ({"w": None} if step == 1 else {})
        check_step(opt, params, grads)
        other.step(grads)
    for name in params:
        np.testing.assert_array_equal(params[name], plain[name])


@both_ways
@pytest.mark.parametrize(
    ("dtype", "size"),
    [("float32", 1e37), ("float32", 1e-30), ("float64", 1.0), ("complex64", 1.0), ("float16", 1e4)],
)
def test_the_whole_range_of_a_dtype(dtype, size, fused):
    params, grads = ({"w": (draw(i, "float64")["w"] * size).astype(dtype)} for i in (0, 1))
    grads["w"][:20] = 0
    opt = oc.SGD(params, lr=0.25, record_norms=True, fused=fused)
    check_step(opt, params, grads)


@both_ways
def test_float64_does_not_overflow(fused):
    opt = oc.SGD({"w": np.full(100, 4e300)}, lr=1.0, record_norms=True, fused=fused)
    opt.step({"w": np.full(100, 1e300)})
    assert opt.norms["w"] == pytest.approx((1e301, 1e301, 3e301))


@both_ways
@pytest.mark.parametrize("stochastic", [False, True])
def test_the_update_is_taken_before_rounding_to_16_bits(stochastic, fused):
    w = np.ones(400, ml_dtypes.bfloat16)
    opt = oc.SGD({"w": w}, 2**-12, record_norms=True, stochastic_rounding=stochastic, fused=fused)
    opt.step({"w": np.ones_like(w)})
    assert opt.norms["w"] == pytest.approx((20, 20 * 2**-12, np.linalg.norm(w.astype(float))))


@both_ways
def test_micro_batches_and_skips_leave_the_last_norms(fused):
    params = draw(0)
    opt = oc.Adam(params, update_every=2, loss_scale=8.0, record_norms=True, fused=fused)
    opt.step(draw(1))
    assert not opt.norms and "no update" in repr(opt.norms)
    mean = oc.tree.map(lambda a, b: (a + b) / 16, draw(1), draw(2))
    check_step(opt, params, draw(2), mean)
    last = dict(opt.norms)
    for _ in range(2):
        opt.step(draw(3) | {"b": np.full(11, np.inf, "float32")})
        assert opt.norms == last
    assert opt.skipped


@both_ways
@pytest.mark.parametrize("lazy", [False, True])
def test_sparse_gradients(lazy, fused):
    params = draw(0)
    opt = oc.AdamW(params, lazy=lazy, record_norms=True, fused=fused)
    for rows in ([1, 5, 5], [2, 5]):
        values, dense = draw(1)["w"][: len(rows)], np.zeros(SHAPES["w"])
        np.add.at(dense, rows, values)
        grads = draw(2) | {"w": oc.Rows(np.array(rows), values)}
        check_step(opt, params, grads, grads | {"w": dense})


@both_ways
@pytest.mark.parametrize("update", [None, 0.5, np.ones(71, "float32")])
def test_an_update_that_is_broadcast_or_left_out(update, fused):
    params = {"w": draw(0)["w"]}
    rule = oc.GradientTransformation(lambda p: (), lambda g, s, p=None: ({"w": update}, s))
    opt = oc.Optimizer(params, rule, record_norms=True, fused=fused)
    check_step(opt, params, {"w": draw(1)["w"]})


def test_many_equal_tensors_keep_their_own_norms_and_one_trace():
    shapes = {f"w{i}": (9, 5) for i in range(40)}
    params = draw(0, shapes=shapes) | {"frozen": np.ones(2**16, "float32")}
    opt = oc.AdamW(params, clip_norm=1.0, record_norms=True, fused=True)
    for missing in ({}, {"w0": None, "w7": None}):
        check_step(opt, params, draw(1, shapes=shapes) | {"frozen": None} | missing)
    assert opt._stepper.cache.entries[0].fused.kinds is not None


def test_a_line_search():
    params = draw(0, "float64", {"w": (5,)})
    before, opt = params["w"].copy(), oc.LBFGS(params, line_search_fn="strong_wolfe")
    opt.record_norms = True
    opt.step(lambda p: ((p["w"] ** 4).sum(), {"w": 4 * p["w"] ** 3}))
    expected = [np.linalg.norm(x) for x in (4 * before**3, params["w"] - before, params["w"])]
    assert opt.norms["w"] == pytest.approx(expected)


@both_ways
def test_tensors(fused):
    torch = pytest.importorskip("torch")
    arrays = draw(0)
    params = {name: torch.from_numpy(x).requires_grad_() for name, x in arrays.items()}
    opt = oc.AdamW(params, record_norms=True, fused=fused)
    check_step(opt, arrays, oc.tree.map(torch.from_numpy, draw(1)), draw(1))


def test_recording_reads_nothing_more_and_skips_missing_gradients():
    plain, opt = (oc.AdamW({"w": np.ones(10**5, "float32")}, record_norms=x) for x in (False, True))
    info, usual = opt.step_info(), plain.step_info()
    assert info.bytes_per_element == pytest.approx(usual.bytes_per_element, abs=1e-3)
    assert info.passes == usual.passes
    (program,) = opt._stepper.next_plan().plan.programs.values()
    sweeps = [x for x in program.segments[0].passes if isinstance(x, ArrayPass)]
    (rows,) = [rows for x in sweeps for k, rows in x.rows.items() if k.stores and k.reductions]
    assert len(rows[0].results) == 3 and rows[0].when is not None


def test_a_number_that_a_rule_only_keeps_is_reduced_in_the_commit():
    def update(grads, state, params=None):
        return -0.5 * grads, (oc.array_namespace(grads).sum(grads * params), state[0])

    rule = oc.GradientTransformation(lambda p: (np.zeros(()), np.zeros(())), update)
    opt = oc.Optimizer(np.full(1000, 2.0), rule, fused=True)
    opt.step(np.ones(1000))
    opt.step(np.ones(1000))
    assert opt.state == (1500, 2000)
    assert opt.step_info().bytes_per_element < 25


@pytest.mark.parametrize("recorded", [False, True])
def test_checkpoints_do_not_know_of_it(tmp_path, recorded):
    runs = [oc.Adam(draw(0)) for _ in range(2)]
    runs[recorded].record_norms = True
    for i, opt in enumerate(runs):
        opt.step(draw(1))
        oc.save(tmp_path / str(i), opt)
    assert (tmp_path / "0").read_bytes() == (tmp_path / "1").read_bytes()
    assert runs[0].state["w"].keys() == runs[1].state["w"].keys()
    assert pickle.loads(pickle.dumps(runs[recorded])).norms == copy.copy(runs[recorded]).norms
    for i, opt in enumerate(runs):
        oc.load(tmp_path / str(1 - i), opt)
    assert not runs[recorded].norms and not runs[not recorded].record_norms


def test_the_option_is_checked_and_can_be_turned_off():
    with pytest.raises(TypeError, match="record_norms must be True or False"):
        oc.Adam(draw(0), record_norms="yes")
    opt = oc.Adam(draw(0), record_norms=True)
    opt.step(draw(1))
    opt.record_norms = False
    with pytest.raises(AttributeError, match="record_norms=True"):
        _ = opt.norms


def test_the_table():
    params = {"<b>": np.array([3.0, 5.0]), "zero": np.ones(1)}
    opt = oc.SGD(params, lr=1.0, record_norms=True)
    opt.step({"<b>": np.array([0.0, 1.0]), "zero": np.ones(1)})
    assert str(opt.norms).splitlines() == [
        "parameter      grad    update    weight  update/weight",
        "<b>        1.00e+00  1.00e+00  5.00e+00       2.00e-01",
        "zero       1.00e+00  1.00e+00  0.00e+00            inf",
    ]
    assert "&lt;b&gt;" in opt.norms._repr_html_() and "<b>" not in opt.norms._repr_html_()

    many = {f"{'block.' * 20}{i}": np.ones(2) for i in range(200)}
    opt = oc.SGD(many, lr=0.1, record_norms=True)
    opt.step(oc.tree.map(np.ones_like, many))
    lines = repr(opt.norms).splitlines()
    assert len(lines) < 70 and max(map(len, lines)) <= 100
    assert len(str(opt.norms).splitlines()) == 201
