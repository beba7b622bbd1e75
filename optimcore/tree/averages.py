"""Moving averages of trees, computed at least in float32."""

from array_api_compat import is_jax_array

from optimcore.arrays import namespace
from optimcore.arrays.memory import place_of
from optimcore.arrays.namespace import Array, Scalar, array_namespace
from optimcore.tree.core import Tree, map, map_present


def is_integral(x: Array) -> bool:
    """Whether `x` is an array of integers or booleans."""
    kinds = ("int", "uint", "bool")
    return not namespace.is_number(x) and namespace.dtype_name(x.dtype).startswith(kinds)


def as_float(x: Array) -> Array:
    """Return `x` in a dtype that holds its fractions and squares: float32 or wider."""
    if is_integral(x):
        return namespace.astype(x, namespace.widest_float(x))
    return namespace.at_least_float32(x)


def times(factor: Scalar, x: Array) -> Array:
    """Return `factor * x`, at least in float32, and no wider because `factor` is."""
    x = as_float(x)
    if type(factor) is not float and getattr(factor, "ndim", 0) > 0:
        _check_fit(factor, x)
    return (factor if namespace.is_number(x) else namespace.astype(factor, x.dtype)) * x


def _check_fit(factor: Array, x: Array) -> None:
    """Refuse an array of rates or decays that would change the shape or the library of `x`."""
    own, shape = tuple(factor.shape), tuple(getattr(x, "shape", ()))
    pairs = zip(reversed(own), reversed(shape), strict=False)
    if len(own) > len(shape) or any(length not in (1, full) for length, full in pairs):
        raise ValueError(
            f"a rate or a decay of shape {own} does not broadcast to a parameter of shape {shape}; "
            "give the parameter axes of length 1, or its group an array that fits"
        )
    if isinstance(x, namespace.Symbolic) or is_jax_array(x):  # These convert, or refuse.
        return
    if namespace.library_of(factor) is not namespace.library_of(x):
        raise TypeError(
            f"a rate or a decay is a {place_of(factor)} array, but a parameter is a {place_of(x)} "
            "array; move it there"
        )


def abs_square(x: Array) -> Array:
    """Return `|x|**2`, which is real, at least in float32."""
    if namespace.is_complex(x):
        xp = array_namespace(x)
        return abs_square(xp.real(x)) + abs_square(xp.imag(x))
    x = as_float(x)
    return x * x


def moving_average(average: Tree, latest: Tree, decay: Scalar) -> Tree:
    """Return `decay * average + (1 - decay) * latest`."""
    weight = 1 - decay
    return map_present(lambda new, old: times(decay, old) + times(weight, new), latest, average)


def bias_correction(moment: Tree, decay: Scalar, count: Scalar) -> Tree:
    """Return `moment / (1 - decay**count)`, which undoes an average's start from zero."""
    correction = 1 / (1 - decay**count)
    return map(lambda x: times(correction, x), moment)


def update_moment(updates: Tree, moments: Tree, decay: Scalar, order: float) -> Tree:
    """Return `decay * moments + (1 - decay) * updates**order`. A `None` update gives `None`."""
    return map_present(
        lambda g, moment: moving_average(moment, namespace.at_least_float32(g) ** order, decay),
        updates,
        moments,
    )


def update_moment_per_elem_norm(updates: Tree, moments: Tree, decay: Scalar, order: float) -> Tree:
    """Like `update_moment`, but a complex update counts by its magnitude."""
    magnitudes = map(lambda g: abs(g) if namespace.is_complex(g) else g, updates)
    return update_moment(magnitudes, moments, decay, order)


def update_infinity_moment(updates: Tree, moments: Tree, decay: Scalar, eps: Scalar) -> Tree:
    """Return `max(|updates| + eps, decay * moments)`. A `None` update gives `None`."""
    xp = array_namespace(updates)
    return map_present(
        lambda g, moment: xp.maximum(
            abs(namespace.at_least_float32(g)) + eps, times(decay, moment)
        ),
        updates,
        moments,
    )
