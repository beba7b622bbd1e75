"""What the estimators share: checked draws from a distribution, and a function's values there."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from optimcore import tree
from optimcore.arrays import namespace, validation
from optimcore.arrays.namespace import Array, Scalar, array_namespace, is_array, is_number
from optimcore.arrays.randomness import check_key
from optimcore.utilities import user_functions
from optimcore.utilities.user_functions import float_arrays, one_number, shaped_like

Function: TypeAlias = Callable[[Array], Scalar]
Params: TypeAlias = Sequence[Array]

GRAD_FN = "(x) returns the gradient of function at one sample x"


@dataclass(frozen=True)
class WithGrad:
    """A function that brings its own gradient, as `.grad`."""

    function: Callable[..., Scalar]
    grad: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Scalar:
        return self.function(*args, **kwargs)


class Draws(NamedTuple):
    """A distribution, the parameters that it was built from, and samples along the first axis."""

    distribution: Any
    params: Params
    samples: Array

    def jacobians(self, method: str, arguments: str, *args: Array) -> Params:
        """Return what a `method` of the distribution gives for each sample and parameter."""
        if not hasattr(self.distribution, method):
            raise TypeError(
                f"{type(self.distribution).__name__} needs a method {method}({arguments}), because "
                "optimcore does not differentiate; it returns one array for each of params, of "
                "shape (num_samples, *param.shape)"
            )
        found = getattr(self.distribution, method)(self.samples, *args)
        return self.checked(f"the result of {method}", found)

    def checked(self, name: str, jacobians: Params) -> Params:
        """Return `jacobians`, which must have one row a sample, in the form of the parameters."""
        like = tree.batch_shape(self.params, (self.samples.shape[0],))
        return shaped_like(name, jacobians, like)  # type: ignore[no-any-return]


def checked_params(params: Params) -> Params:
    """Return the parameters of a distribution as arrays of float32 or wider."""
    if not isinstance(params, tuple | list) or not all(is_array(p) or is_number(p) for p in params):
        raise TypeError(
            "params must be a tuple or list of arrays, the arguments of dist_builder, such as "
            f"(loc, log_scale), not {tree.map(lambda leaf: type(leaf).__name__, params)}"
        )
    return tree.map(namespace.at_least_float32, float_arrays("params", params))  # type: ignore[no-any-return]


def draw(params: Params, dist_builder: Callable[..., Any], rng: int, num_samples: int) -> Draws:
    """Check the arguments that all estimators take, and sample."""
    params = checked_params(params)
    user_functions.require_callable("dist_builder", dist_builder)
    key, count = check_key("rng", rng), validation.whole("num_samples", num_samples, 1)
    distribution = dist_builder(*params)
    if not hasattr(distribution, "sample"):
        raise TypeError(
            "dist_builder must return a distribution with a method sample(shape, key), as "
            f"multi_normal does, not a {type(distribution).__name__}"
        )
    # Its derivatives are for its own parameters, and would silently miss a change of variables.
    if [id(p) for p in getattr(distribution, "params", params)] != [id(p) for p in params]:
        raise ValueError(
            "dist_builder must pass params to the distribution unchanged, all and in order, "
            "because optimcore cannot differentiate through it; pass the distribution's own "
            "parameters, and apply the chain rule to the result"
        )
    samples = distribution.sample((count,), key)
    if not is_array(samples) or tuple(samples.shape[:1]) != (count,):
        raise ValueError(
            f"the distribution's sample(({count},), key) must return an array with {count} rows, "
            f"not {getattr(samples, 'shape', type(samples).__name__)}"
        )
    return Draws(distribution, params, samples)


def rows(samples: Array) -> Iterator[Array]:
    """Yield each sample."""
    return (samples[index, ...] for index in range(samples.shape[0]))


def values_at(function: Function, points: Iterable[Array], like: Array) -> Array:
    """Return a vector beside `like` of the values of `function`, called on one point at a time."""
    user_functions.require_callable("function", function)
    values = [one_number("the result of function", function(point), like) for point in points]
    return array_namespace(like).stack(values)
