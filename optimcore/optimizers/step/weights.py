"""The weight of one call's gradients in the mean over a window, and over ranks."""

from typing import Any

from optimcore.arrays import validation
from optimcore.optimizers.options import Options
from optimcore.params import frameworks

KEY = "<weight>"
"""A weight travels among the step's keywords, as an input of the kernels. No rule is given it."""

_LIMIT = 2.0**64
"""Within this factor of 1, a weight times a gradient stays in the range of float32."""


def checked(weight: Any, options: Options) -> float:
    """Return it as a float, unless it is no weight or could have no effect."""
    if options.update_every == 1 and options.comm is None:
        raise ValueError(
            "weight has no effect without update_every or comm, since the mean is then of one "
            "gradient; leave it out, or multiply the loss to scale the gradient"
        )
    expected = "0, or a finite number from 2**-64 to 2**64"
    number = frameworks.unwrapped(weight)
    return float(
        validation.real("weight", number, expected, lambda x: x == 0 or 1 / _LIMIT <= x <= _LIMIT)
    )


def attach(
    weight: float, values: list[Any], keywords: dict[str, Any] | None, options: Options
) -> tuple[list[Any], dict[str, Any]]:
    """Return a step's arguments. At weight 0 its gradients and loss go, since they may be 0 / 0."""
    keywords = {**(keywords or {}), KEY: weight}
    if not weight:
        count = len(values) // 2
        values = values[:count] + [None] * count
        if options.comm is None:  # With ranks, the loss is the others' mean.
            keywords.pop("value", None)
    return values, keywords
