"""Rules for real numbers, applied to complex parameters."""

from typing import Any, NamedTuple

from optimcore import tree
from optimcore.arrays.namespace import Array, array_namespace, astype, is_complex
from optimcore.transforms import base, combining
from optimcore.tree import Tree


class SplitRealAndImaginaryArrays(NamedTuple):
    """What the inner rule sees in place of a complex array."""

    real: Array
    imaginary: Array


class SplitRealAndImaginaryState(NamedTuple):
    """The state of the inner rule."""

    inner_state: Any


@base.recorded
def split_real_and_imaginary(
    inner: base.GradientTransformation,
) -> base.GradientTransformationExtraArgs:
    """Treat each complex array as two real ones: `u = inner(real(g)) + 1j * inner(imag(g))`.

    Args:
        inner: Gets one tree, with a pair in place of each complex leaf, and the other leaves as
            they are.
    """
    inner = combining.wrapped("inner", inner)

    def init(params: Tree) -> SplitRealAndImaginaryState:
        return SplitRealAndImaginaryState(inner.init(tree.map(_split, params)))

    def update(
        updates: Tree, state: SplitRealAndImaginaryState, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, SplitRealAndImaginaryState]:
        grads, params = tree.map(_split, (updates, params))
        parts, inner_state = inner.update(grads, state.inner_state, params, **extra_args)
        return tree.map(_joined, updates, parts), SplitRealAndImaginaryState(inner_state)

    return base.GradientTransformationExtraArgs(init, update)


def _split(x: Array) -> Any:
    if not is_complex(x):
        return x
    xp = array_namespace(x)
    return SplitRealAndImaginaryArrays(xp.real(x), xp.imag(x))


def _joined(like: Array, parts: Any) -> Array:
    if not is_complex(like):
        return parts
    return astype(parts.real, like.dtype) + astype(parts.imaginary, like.dtype) * 1j
