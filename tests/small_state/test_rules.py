"""Whatever a rule of the catalogue marks as a moment, it still follows float32 in 8 or 16 bits."""

import functools
import math

import numpy as np
import pytest

import optimcore as oc
from optimcore.tree import moments
from tests.rules import problem
from tests.rules.case import Call, Class, Function
from tests.rules.cases import CLASSES, FUNCTIONS, one_of_each

STEPS = 30
MOST_ERROR = {"int8": 0.2, "bfloat16": 0.1}
MOST_GROWTH = 2.0


def shapes_for(case):
    """The case's shapes, with the largest grown until it is coded, and that one's name."""
    shapes = case.shapes or problem.SHAPES
    name = max(shapes, key=lambda name: math.prod(shapes[name]))
    factor = math.ceil((moments.LEAST_CODED / math.prod(shapes[name])) ** (1 / len(shapes[name])))
    return shapes | {name: tuple(factor * side for side in shapes[name])}, name


def parts(size):
    """Masks of the elements whose gradients are noisy, nearly constant, and always zero."""
    index = np.arange(size)
    idle = index % 8 == 0
    return ~idle & (index < size // 2), ~idle & (index >= size // 2), idle


@functools.cache
def gradients(shape):
    rng, size = np.random.default_rng(0), math.prod(shape)
    noisy, steady, _ = parts(size)
    noise = rng.standard_normal((STEPS, size), np.float32)
    grads = rng.lognormal(size=size) * (noisy * noise + steady * (1 + 0.01 * noise))
    return grads.astype(np.float32).reshape(STEPS, *shape)


def start(case, fused=False, **options):
    params = problem.random_tree(0, "float32", 0.1, shapes_for(case)[0])
    return params, problem.make_optimizer(case, params, fused=fused, **options)


def steps_of(case, steps=STEPS, **options):
    """Return how the large tensor moves at each step, flat."""
    shapes, name = shapes_for(case)
    params, optimizer = start(case, **options)
    grads, path = problem.random_tree(1, "float32", shapes=shapes), [params[name].flatten()]
    for step, grad in enumerate(gradients(shapes[name])[:steps]):
        grads[name] = grad.copy()
        optimizer.step(grads, extra=case.keywords(params, grads, step) or None)
        path.append(params[name].flatten())
    return np.diff(path, axis=0).astype(np.float64)


def has_marks(case):
    with moments.marking() as marked:
        start(case)
    return any(map(moments.can_be_coded, marked.values()))


def faults(case, dtypes):
    """Return the ways in which the case departs from its run in float32."""
    expected, found = steps_of(case), []
    noisy, steady, idle = parts(expected.shape[1])
    for dtype in dtypes:
        actual = steps_of(case, state_dtype=dtype)
        for name, part in {"noisy": noisy, "steady": steady}.items():
            ours, exact = actual[:, part], expected[:, part]
            error, size = np.linalg.norm(ours - exact), np.linalg.norm(exact)
            if not error <= MOST_ERROR[dtype] * size:
                found.append(f"{dtype}, {name}: error {error / size:.2f}")
            if not abs(ours).max() <= MOST_GROWTH * abs(exact).max():
                found.append(f"{dtype}, {name}: step {abs(ours).max() / abs(exact).max():.1f}")
        if actual[:, idle & ~expected.any(axis=0)].any():
            found.append(f"{dtype}: a weight moved with no gradient")
    return found


RULES = one_of_each(FUNCTIONS + CLASSES)
MARKED = [case for case in RULES if has_marks(case)]


@pytest.mark.parametrize("case", MARKED, ids=str)
def test_a_rule_with_marks_follows_float32(case):
    is_lazy = start(case)[1].lazy
    assert not faults(case, ["bfloat16"] if is_lazy else list(MOST_ERROR))


def test_rules_whose_errors_would_compound_have_no_marks():
    """Some of these take a thousand steps to go wrong, which the sweep does not have."""
    full = {"Adadelta", "ASGD", "Rprop", "adadelta", "apply_every", "rprop", "scale_by_lbfgs"}
    full |= {"contrib.cocob", "contrib.madgrad", "contrib.momo", "optimistic_gradient_descent"}
    assert full <= {case.call.name for case in RULES if case not in MARKED}


class AllMarked(Call):
    """A rule in which every slot that starts from one value is marked."""

    def make(self, library):
        tx = super().make(library)

        def marked(slot):
            is_even = isinstance(slot, np.ndarray) and np.ptp(slot) == 0
            return oc.moments_like(slot, float(slot.flat[0])) if is_even else slot

        return oc.GradientTransformation(lambda p: oc.tree.map(marked, tx.init(p)), tx.update)


@pytest.mark.parametrize(
    "call",
    [
        AllMarked("scale_by_stddev", 0.7),
        AllMarked("adabelief", 0.1, 0.5, 0.5),
        AllMarked("contrib.cocob", 1.0),
    ],
    ids=str,
)
def test_the_sweep_finds_unsafe_marks(call):
    assert faults(Function(call), ["int8"])


ADAM = Call("adam", 0.1)
RESTARTING = Call("contrib.sam", Call("sgd", 0.1), Call("yogi", 0.1), 3, True)
SAMPLE = [
    (Class(Call("Adagrad", initial_accumulator_value=0.1)), "int8"),
    (Class(Call("SGD", momentum=0.9)), "bfloat16"),
    (Function(Call("amsgrad", learning_rate=0.1)), "int8"),
    (Function(Call("flatten", ADAM)), "int8"),
    (Function(Call("chain", Call("MultiSteps", ADAM, 2))), "bfloat16"),
    (Function(RESTARTING), "int8"),
]


@pytest.mark.parametrize(("case", "dtype"), SAMPLE, ids=str)
def test_fused_equals_eager(case, dtype):
    fused, eager = (steps_of(case, 7, state_dtype=dtype, fused=fused) for fused in (True, False))
    # A last digit can tip a rounding, which then differs by a whole code.
    assert np.isclose(fused, eager, **problem.TOLERANCES["float32"]).mean() > 0.999
    assert not np.allclose(eager, steps_of(case, 7), **problem.TOLERANCES["float32"])


def test_a_restart_in_a_traced_step_keeps_the_codes():
    params, optimizer = start(Function(RESTARTING), fused=True, state_dtype="int8")
    for _ in range(4):
        optimizer.step(params)
        assert stored_dtypes(optimizer) == ["uint8", "uint8", "float32"]


def stored_dtypes(optimizer):
    """The dtypes in which the slots of the large tensor are held."""
    arrays = optimizer._stepper.state.arrays
    return [x.dtype.name for x in arrays if x.size >= moments.LEAST_CODED]


@pytest.mark.parametrize(
    ("tx", "dtypes"),
    [
        (oc.adam(0.1, mu_dtype=np.float32), ["float32", "uint8"]),
        (oc.adam(0.1, mu_dtype=np.float16), ["float16", "uint8"]),
        (oc.MultiSteps(oc.adam(0.1), 2).gradient_transformation(), ["uint8", "uint8", "float32"]),
        (oc.contrib.schedule_free_adamw(), ["uint8", "float32"]),
        (oc.contrib.prodigy(), ["uint8", "uint8", "float32", "float32"]),
        (oc.rmsprop(0.1, centered=True, momentum=0.9), ["float32", "float32", "uint8"]),
    ],
    ids=["mu_dtype-32", "mu_dtype-16", "MultiSteps", "schedule-free", "prodigy", "centered"],
)
def test_only_moments_without_a_dtype_of_their_own_are_coded(tx, dtypes):
    w = np.ones(moments.LEAST_CODED, np.float32)
    optimizer = oc.Optimizer(w, tx, state_dtype="int8", fused=False)
    optimizer.step(w.copy())
    assert stored_dtypes(optimizer) == dtypes


def test_outside_an_optimizer_moments_are_ordinary_arrays():
    params = {"a": np.ones(moments.LEAST_CODED, np.float16), "b": np.ones(2)}
    made = oc.moments_like(params, 0.5)
    assert [x.dtype for x in made.values()] == [np.float32, np.float64]
    assert all(x.flags.writeable and (x == 0.5).all() for x in made.values())


@pytest.mark.parametrize("value", [np.nan, "0", np.arange(2.0)], ids=repr)
def test_a_moment_starts_from_one_finite_number(value):
    with pytest.raises((TypeError, ValueError), match="value must be a finite number"):
        oc.moments_like(np.ones(2), value)
