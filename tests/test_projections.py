"""Projections give optax's points on any tree, and `projected` keeps parameters in their set."""

import functools
import inspect

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import optimcore as oc
from optimcore import projections
from optimcore.projections import (
    projection_box,
    projection_halfspace,
    projection_hypercube,
    projection_hyperplane,
    projection_l1_ball,
    projection_l1_sphere,
    projection_l2_ball,
    projection_l2_sphere,
    projection_linf_ball,
    projection_simplex,
    projection_vector,
)
from optimcore.projections.simplex import onto_simplex
from tests.rules import problem
from tests.rules.test_libraries import CONVERTERS, to_numpy

QUICK = settings(max_examples=40, deadline=None, derandomize=True, database=None)
SHAPES = {"weight": (2, 3), "empty": (0, 2), "gain": ()}
POINT, NORMAL = (problem.random_tree(seed, "float64", shapes=SHAPES) for seed in (1, 2))
UPPER = oc.tree.map(abs, NORMAL)
ONES = np.ones(4)

# Each ball and half-space is there with the point inside, and with it outside.
CALLS = [
    ("box", (oc.tree.scale(-0.5, UPPER), UPPER)),
    ("halfspace", (NORMAL, -9.0)),
    ("halfspace", (NORMAL, 9.0)),
    ("hyperplane", (NORMAL, 0.5)),
    ("l1_ball", ()),
    ("l1_ball", (50.0,)),
    ("l1_sphere", (50.0,)),
    ("l2_ball", ()),
    ("l2_ball", (50.0,)),
    ("l2_sphere", (50.0,)),
    ("linf_ball", (0.4,)),
    ("non_negative", ()),
    ("simplex", (2.0,)),
    ("vector", (NORMAL,)),
]
each_call = pytest.mark.parametrize(("name", "args"), CALLS, ids=[name for name, _ in CALLS])


def bound(name, args, library=oc):
    return lambda point: getattr(library.projections, f"projection_{name}")(point, *args)


@each_call
def test_point_and_derivative_match_optax(name, args):
    def with_derivative(library):
        return jax.jit(lambda x: jax.jvp(bound(name, args, library), (x,), (UPPER,)))(POINT)

    with jax.enable_x64(True):
        expected = with_derivative(optax)
        problem.assert_close(with_derivative(oc), expected, "float64")
    problem.assert_close(bound(name, args)(POINT), expected[0], "float64")


def test_hypercube_matches_optax():
    expected = optax.projections.projection_hypercube(jnp.asarray(POINT["weight"]), 0.5)
    problem.assert_close(projection_hypercube(POINT, 0.5)["weight"], expected, "float32")


@pytest.mark.parametrize("name", [n for n in dir(optax.projections) if n.startswith("projection_")])
def test_signature_is_that_of_optax(name):
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]
        for function in (getattr(projections, name), getattr(optax.projections, name))
    )
    assert ours == theirs


@pytest.mark.parametrize("library", CONVERTERS)
@each_call
def test_other_libraries(name, args, library):
    point = oc.tree.map(CONVERTERS[library], oc.tree.cast(POINT, "float32"))
    result = bound(name, args)(point)
    assert problem.layout(result) == problem.layout(point)
    problem.assert_close(to_numpy(result), bound(name, args)(POINT), "float32")


@pytest.mark.parametrize("narrow", [np.float16, ml_dtypes.bfloat16, np.float32])
@each_call
def test_mixed_dtypes_and_python_numbers_are_kept(name, args, narrow):
    point = {**POINT, "weight": POINT["weight"].astype(narrow), "gain": 0.7}
    point["weight"].flags.writeable = False
    result, expected = (bound(name, args)(x) for x in (point, oc.tree.cast(point, "float64")))
    assert problem.layout(result) == problem.layout(point)
    np.testing.assert_allclose(
        result["weight"].astype(float), expected["weight"], rtol=float(ml_dtypes.finfo(narrow).eps)
    )


@each_call
def test_zero_lands_in_the_set(name, args):
    once = bound(name, args)(oc.tree.zeros_like(POINT))
    problem.assert_close(bound(name, args)(once), once, "float64")


@pytest.mark.parametrize("nothing", [{}, None, [np.zeros((0, 2))]])
def test_a_tree_without_elements_comes_back(nothing):
    spheres = (projection_l1_sphere, projection_l2_sphere, projection_simplex)
    for project in (*spheres, projection_l1_ball, projection_l2_ball, projection_hypercube):
        np.testing.assert_equal(project(nothing), nothing)
    np.testing.assert_equal(projection_halfspace(nothing, nothing, 1.0), nothing)


def test_spheres_move_zeros():
    np.testing.assert_array_equal(projection_l2_sphere(0 * ONES), ONES / 2)
    np.testing.assert_array_equal(projection_l1_sphere(np.array([0.0, -1.0]), 3), [1, -2])


def test_a_radius_of_zero_or_infinity():
    for project in (projection_l1_ball, projection_l2_ball, projection_linf_ball):
        np.testing.assert_array_equal(project(ONES, 0), 0 * ONES)
        np.testing.assert_array_equal(project(ONES, np.inf), ONES)


def test_l2_ball_has_a_derivative_at_zero():
    np.testing.assert_array_equal(jax.jit(jax.jacrev(projection_l2_ball))(0 * ONES), np.eye(4))


def test_integers_become_floats():
    np.testing.assert_array_equal(projection_simplex(np.array([3, 3])), [0.5, 0.5], strict=True)
    assert projection_box([3, -1], 0, 2.5) == [2.5, 0.0]


def test_complex_points():
    point, normal = (problem.random_tree(seed, "complex128", shapes=SHAPES) for seed in (1, 2))
    assert oc.tree.vdot(normal, projection_hyperplane(point, normal, 2.0)) == pytest.approx(2)
    problem.assert_close(
        projection_vector(oc.tree.scale(1j, normal), normal), oc.tree.scale(1j, normal), "float64"
    )
    np.testing.assert_allclose(projection_l1_ball(np.array([3 + 4j, 1j])), [0.6 + 0.8j, 0])


@pytest.mark.parametrize("library", ["numpy", "jax"])
def test_extreme_magnitudes(library):
    convert = CONVERTERS[library]
    limits = np.finfo(convert(ONES).dtype)
    huge, tiny = convert(ONES * float(limits.max)), convert(ONES * float(limits.tiny))
    for extreme in (huge, tiny):
        np.testing.assert_allclose(projection_l2_sphere(extreme), 0.5, rtol=1e-6)
        np.testing.assert_allclose(projection_hyperplane(convert(ONES), extreme, 0), 0, atol=1e-6)
    np.testing.assert_allclose(projection_l2_ball(huge / 4), 0.5, rtol=1e-6)
    np.testing.assert_array_equal(projection_l1_ball(-huge), -0.25)
    np.testing.assert_array_equal(projection_simplex([huge, -huge]), [ONES / 4, 0 * ONES])


@QUICK
@given(arrays(np.float32, (3, 5), elements=st.integers(-64, 64).map(lambda n: n / 32)))
def test_rows_of_a_simplex_do_not_feel_a_large_shift(values):
    expected = [projection_simplex(row) for row in values]
    np.testing.assert_allclose(onto_simplex(values + 1e4, 1.0), expected, atol=1e-6)


def test_forms_of_a_bound():
    point = {"a": [5 * ONES, -5 * ONES], "b": np.full((2, 2), 5, np.float32)}
    result = projection_box(point, {"a": None, "b": -1e300}, {"a": np.float64(1), "b": ONES[:2]})
    np.testing.assert_equal(result, {"a": [ONES, -5 * ONES], "b": np.ones((2, 2))})
    assert problem.layout(result) == problem.layout(point)
    assert np.isnan(projection_box(np.array(np.nan), 0, 1))


@pytest.mark.parametrize(
    ("project", "args", "message"),
    [
        (projection_box, ({"w": ONES}, 2, 1), r"lower must be at most upper.*'w'.*2.0 to 1.0"),
        (projection_box, (ONES, np.arange(4), 2), "lower must be at most upper"),
        (projection_box, (ONES, np.nan, 1), "lower must be .*nan"),
        (projection_box, (ONES, 0, "1"), "upper must be a number or an array, not str"),
        (projection_box, (ONES, 0, np.ones((4, 1))), r"upper .*\(4, 1\) does not broadcast"),
        (projection_box, ({"w": ONES}, {"v": 0}, 1), "lower must be .* fits the leaves"),
        (projection_box, (1j * ONES, 0, 1), "a box needs real parameters"),
        (projection_hypercube, (ONES, -1), "scale must be 0 or more"),
        (projection_linf_ball, (ONES, -1), "scale must be 0 or more"),
        (projection_l1_ball, (ONES, -1), "scale must be .*empty"),
        (projection_l2_ball, (ONES, np.nan), "scale must be .*nan"),
        (projection_l2_ball, (["1"],), "arrays or numbers, not str"),
        (projection_l1_sphere, (ONES, -1), "scale must be .*empty"),
        (projection_l2_sphere, (ONES, np.inf), "scale must be a finite number"),
        (projection_simplex, (ONES, -1), "scale must be .*empty"),
        (projection_simplex, (1j * ONES,), "a simplex needs real parameters"),
        (projection_vector, (ONES, 0 * ONES), "a must be finite and not all zeros"),
        (projection_vector, (ONES, 1j * ONES), "a is complex where x is real"),
        (projection_hyperplane, (ONES, np.nan * ONES, 1), "a must be finite"),
        (projection_hyperplane, (ONES, ONES[:1], 1), r"shapes of x: found shape \(1,\)"),
        (projection_halfspace, (ONES, 0 * ONES, 1), "not all zeros"),
        (projection_halfspace, (ONES, ONES, np.nan), "b must be a finite number"),
    ],
)
def test_refusals(project, args, message):
    with pytest.raises((ValueError, TypeError), match=message):
        project(*args)


def in_box(lower, upper):
    return oc.projected(oc.identity(), lambda p: projection_box(p, lower, upper))


def stepped(tx, start, update, form):
    if form == "functional":
        return oc.apply_updates(start, tx.update(update, tx.init(start), start)[0])
    params = start.copy()
    oc.Optimizer(params, tx, fused=form == "fused").step(update)
    return params


@pytest.mark.parametrize("form", ["functional", "eager", "fused"])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
@settings(QUICK, max_examples=15)
@given(st.integers(0, 2**32), st.floats(-1, 1), st.floats(-1, 1))
def test_parameters_stay_exactly_in_a_box(form, dtype, seed, one_size, other_size):
    rng, decades = np.random.default_rng(seed), np.log10(float(ml_dtypes.finfo(dtype).max))
    wide = np.result_type(dtype, np.float32)

    def draw(*sizes):
        exponents = decades * rng.choice(sizes, 500) + rng.normal(size=500)
        values = 10 ** np.minimum(exponents, decades - 1e-3) * rng.uniform(-1, 1, 500)
        # Kernels take subnormal numbers for zero, so a bound cannot be one.
        return np.where(abs(values) < np.finfo(wide).tiny, 0, values)

    lower, start, upper = np.sort([draw(one_size, other_size) for _ in range(3)], axis=0)
    start, update = start.astype(dtype), draw(one_size, other_size).astype(dtype)
    result = stepped(in_box(lower, upper), start, update, form)
    assert (result >= lower.astype(wide).astype(dtype)).all()
    assert (result <= upper.astype(wide).astype(dtype)).all()


@pytest.mark.parametrize("form", ["functional", "eager", "fused"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_wall_is_reached_from_either_side_and_never_passed(form, dtype):
    start = np.random.default_rng(0).uniform(-3, 3, 1000).astype(dtype)
    wall = dtype(0.1)
    assert (start + (wall - start) > wall).any()
    result = stepped(in_box(-4, 0.1), start, np.full_like(start, 9), form)
    assert (result <= wall).all()
    assert (result >= wall - 2 * np.finfo(dtype).eps).all()


def test_a_box_holds_under_jit():
    tx = oc.projected(oc.sgd(0.3), lambda p: projection_box(p, -0.7, 0.1))
    start, grads = np.random.default_rng(0).uniform(-3, 3, (2, 1000)).astype(np.float32)
    result = jax.jit(lambda p, g: stepped(tx, p, g, "functional"))(start, grads)
    assert ((result >= -0.7) & (result <= 0.1)).all()


def test_updates_that_stay_inside_keep_every_bit():
    tiny = oc.tree.scale(1e-30, NORMAL)
    np.testing.assert_equal(in_box(-9, 9).update(tiny, (), POINT)[0], tiny)


def info_of(tx):
    params, grads = (
        problem.random_tree(n, "float32", shapes={"w": (7, 9), "b": (9,)}) for n in (0, 1)
    )
    optimizer = oc.Optimizer(params, tx, fused=True)
    optimizer.step(grads)
    return optimizer.step_info()


def test_a_box_fuses_into_the_pass_of_the_rule():
    for tx in (oc.adam(0.1), oc.projected(oc.adam(0.1), projection_hypercube)):
        info = info_of(tx)
        assert (info.passes, info.bytes_per_element) == (1, 28)


def test_an_l2_ball_adds_a_reduction():
    info = info_of(oc.projected(oc.adam(0.1), projection_l2_ball))
    assert (info.passes, info.library_calls) == (2, {})


@pytest.mark.parametrize("project", [projection_simplex, projection_l1_ball])
def test_sorting_is_a_library_call(project):
    assert "sort" in info_of(oc.projected(oc.adam(0.1), project)).library_calls


@each_call
def test_every_set_runs_fused(name, args):
    params, tx = oc.tree.map(np.copy, POINT), oc.projected(oc.identity(), bound(name, args))
    oc.Optimizer(params, tx, fused=True).step(NORMAL)
    problem.assert_close(params, bound(name, args)(oc.tree.add(POINT, NORMAL)), "float64")


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("project", [projection_l2_ball, projection_linf_ball])
def test_a_radius_can_be_a_hyperparameter(project, fused):
    def rule(scale: float):
        return oc.projected(oc.identity(), functools.partial(project, scale=scale))

    params = np.zeros(1)
    optimizer = oc.Optimizer(params, rule, {"scale": 1.0}, fused=fused)
    for scale in (1.0, 2.0):
        optimizer.param_groups[0]["scale"] = scale
        optimizer.step(np.full(1, 4.0))
        assert params == pytest.approx(scale)
    optimizer.param_groups[0]["scale"] = -1.0
    with pytest.raises(ValueError, match="scale must be"):
        optimizer.step(np.ones(1))
    assert params == pytest.approx(2.0)


@pytest.mark.parametrize("fused", [True, False])
def test_a_missing_gradient_leaves_a_parameter_and_its_state_alone(fused):
    params = {"moved": 5 * ONES, "left": 5 * ONES}
    tx = oc.projected(oc.per_leaf(oc.adam(0.1)), projection_hypercube)
    optimizer = oc.Optimizer(params, tx, fused=fused)
    optimizer.step({"moved": ONES, "left": None})
    np.testing.assert_equal(params, {"moved": ONES, "left": 5 * ONES})
    assert [oc.tree.get(optimizer.state[name], "count") for name in params] == [1, 0]


def test_keywords_reach_through():
    params = 3 * ONES
    tx = oc.projected(oc.polyak_sgd(), lambda p: projection_box(p, 1, 4))
    optimizer = oc.Optimizer(params, tx)
    for _ in range(4):
        optimizer.step(lambda x: (x @ x, 2 * x))
    np.testing.assert_array_equal(params, ONES)


@pytest.mark.parametrize(
    "rule", [oc.lbfgs(), oc.chain(oc.sgd(1.0), oc.scale_by_backtracking_linesearch(5))]
)
def test_line_search_under_a_projection_is_refused(rule):
    tx = oc.projected(rule, lambda p: projection_box(p, 1, 4))
    for start in (tx.init, lambda params: oc.Optimizer(params, tx)):
        with pytest.raises(ValueError, match=r"evaluates the loss.*L-BFGS-B"):
            start(3 * ONES)


def test_projected_needs_parameters_and_a_projection_that_keeps_their_form():
    with pytest.raises(ValueError, match="projected needs the parameters"):
        in_box(0, 1).update(ONES, ())
    with pytest.raises(ValueError, match="result of projection must have the structure"):
        oc.projected(oc.identity(), np.sum).update(ONES, (), ONES)
