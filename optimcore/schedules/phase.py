"""How far a schedule is through one of its phases."""

from optimcore.arrays.namespace import Scalar, array_namespace, is_known_zero


def progress(elapsed: Scalar, duration: Scalar) -> Scalar:
    """Return `elapsed / duration`, held within [0, 1]. A phase of no length ends as it begins."""
    if type(elapsed) in (int, float) and type(duration) is float:
        return 1.0 if elapsed >= duration else 0.0 if elapsed <= 0 else elapsed / duration
    xp = array_namespace(elapsed, duration)
    if is_known_zero(duration):
        return xp.where(elapsed >= 0, 1.0, 0.0)
    return xp.minimum(xp.maximum(elapsed / duration, 0.0), 1.0)
