"""The parameters and gradients that every case runs on, and the ways to run one."""

import numpy as np

import optimcore as oc
from tests.rules.case import Call, Class

# JAX compiles each operation once for each shape, so these are few. The first has whole vectors
# and a remainder at any vector width.
SHAPES = {"weight": (7, 11), "bias": (11,), "gain": ()}

# Sizes that rise and fall take maxima and limits through both of their branches.
GRADIENT_SIZES = (1.0, 3.0, 0.02, 0.5, 0.01, 2.0, 0.1)

MASK = {"weight": True, "bias": False, "gain": True}
FALLING_RATE = Call("linear_schedule", 0.1, 0.01, 8)

TOLERANCES = {
    "float64": {"rtol": 1e-11, "atol": 1e-12},
    "complex128": {"rtol": 1e-11, "atol": 1e-12},
    "float32": {"rtol": 1e-4, "atol": 1e-5},
}


def matrices(params):
    return oc.tree.map(lambda param: param.ndim == 2, params)


def random_tree(seed, dtype, size=1.0, shapes=None):
    rng = np.random.default_rng(seed)

    def draw(shape):
        real, imaginary = size * rng.standard_normal((2, *shape))
        return np.array(real + 1j * imaginary if np.dtype(dtype).kind == "c" else real, dtype)

    return {name: draw(shape) for name, shape in (shapes or SHAPES).items()}


def parameters(dtype, shapes=None):
    return random_tree(0, dtype, shapes=shapes)


def gradients(steps, dtype, missing=False, shapes=None):
    """With `missing`, one parameter starts late and another skips every third step."""
    for step in range(steps):
        grads = random_tree(step + 1, dtype, GRADIENT_SIZES[step % len(GRADIENT_SIZES)], shapes)
        first, *others = grads
        if missing and others and step < 4:
            grads[others[0]] = None
        if missing and others and step % 3 == 2 and (step >= 4 or len(others) > 1):
            grads[first] = None
        yield grads


def run_functional(tx, steps, dtype, convert=np.asarray, apply_updates=oc.apply_updates, case=None):
    """Return the last parameters and the last state."""
    shapes = case and case.shapes
    params = oc.tree.map(convert, parameters(dtype, shapes))
    state = tx.init(params)
    for step, grads in enumerate(gradients(steps, dtype, shapes=shapes)):
        grads = oc.tree.map(convert, grads)
        keywords = case.keywords(params, grads, step) if case else {}
        updates, state = tx.update(grads, state, params, **keywords)
        params = apply_updates(params, updates)
    return params, state


def run_case(case, dtype, convert=np.asarray, wrap=lambda update: update):
    tx = case.call.make(oc)
    tx = oc.GradientTransformation(tx.init, wrap(tx.update))
    return run_functional(tx, case.steps, dtype, convert, case=case)


def has_own_average(case):
    """Whether it refuses `average_decay`, which tests of all options then leave out."""
    return case.call.name == "AdamWScheduleFree"


def make_optimizer(case, params, **options):
    if has_own_average(case):
        options.pop("average_decay", None)
    if isinstance(case, Class):
        return case.call.make(oc, params, **options)
    if case.call.args:
        return oc.Optimizer(params, case.call.make(oc), **options)
    # Given as a function, the rule has its hyperparameters traced too.
    return oc.Optimizer(params, case.call.function(oc), case.call.keywords(oc), **options)


def run_optimizer(case, dtype, convert=np.asarray, missing=False, **options):
    """Return the last parameters and the optimizer."""
    start, missing = parameters(dtype, case.shapes), missing and case.missing
    params = {name: oc.Param(convert(value)) for name, value in start.items()}
    optimizer = make_optimizer(case, params, **options)
    for step, grads in enumerate(gradients(case.steps, dtype, missing, case.shapes)):
        for name, grad in oc.tree.map(convert, grads).items():
            params[name].grad = grad
        extra = None
        if case.extra:
            data = {name: param.data * 1 for name, param in params.items()}
            filled = {
                name: 0 * data[name] if p.grad is None else p.grad for name, p in params.items()
            }
            extra = case.extra(data, filled, step)
        optimizer.step(extra=extra)
    return {name: param.data for name, param in params.items()}, optimizer


def assert_close(actual, expected, dtype):
    for ours, theirs in zip(oc.tree.leaves(actual), oc.tree.leaves(expected), strict=True):
        assert np.shape(ours) == np.shape(theirs)
        np.testing.assert_allclose(ours, theirs, equal_nan=False, **TOLERANCES[dtype])


def layout(tree):
    """The structure, shapes and dtypes of a tree, to be compared with another's."""

    def described(leaf):
        return f"{leaf.dtype}{tuple(leaf.shape)}" if hasattr(leaf, "dtype") else type(leaf).__name__

    return oc.tree.map(described, tree)
