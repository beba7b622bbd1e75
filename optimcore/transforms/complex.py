"""Complex parameters as pairs of real ones, which is how PyTorch's optimizers see them."""

from typing import Any

from optimcore import tree
from optimcore.arrays.namespace import Array, array_namespace, astype, is_array, is_complex
from optimcore.transforms import base


def on_real_pairs(inner: base.GradientTransformation) -> base.GradientTransformationExtraArgs:
    """Run a rule for one array on a complex one's real and imaginary parts, along a new last axis.

    State that has the parameter's shape is kept complex. A real array goes straight to `inner`.
    """
    inner = base.with_extra_args_support(inner)

    def init(param: Array) -> Any:
        if not is_complex(param):
            return inner.init(param)
        pairs = _as_pairs(param)

        def stored(slot: Any) -> Any:
            has_pairs = is_array(slot) and slot.shape == pairs.shape
            return _from_pairs(slot, param.dtype) if has_pairs else slot

        return tree.map(stored, inner.init(pairs))

    def update(
        grad: Array, state: Any, param: Array = None, **extra_args: Any
    ) -> tuple[Array, Any]:
        if not is_complex(grad if param is None else param):
            return inner.update(grad, state, param, **extra_args)
        if param is not None:
            grad = astype(grad, param.dtype)
        results = inner.update(*tree.map(_as_pairs, (grad, state, param)), **extra_args)
        step, new_state = tree.map(
            lambda old, new: _from_pairs(new, old.dtype) if is_complex(old) else new,
            (grad, state),
            results,
        )
        return step, new_state

    return base.GradientTransformationExtraArgs(init, update)


def _as_pairs(x: Array) -> Array:
    if not is_complex(x):
        return x
    xp = array_namespace(x)
    return xp.stack([xp.real(x), xp.imag(x)], axis=-1)


def _from_pairs(pairs: Array, dtype: Any) -> Array:
    return astype(pairs[..., 0], dtype) + astype(pairs[..., 1], dtype) * 1j


def require_real(values: Any, user: str) -> None:
    """Refuse complex leaves, for a rule or a set that rests on the order of numbers."""
    for leaf in tree.leaves(values):
        if is_complex(leaf):
            raise TypeError(
                f"{user} needs real parameters, not {leaf.dtype}; keep the real and imaginary "
                "parts as separate leaves, as contrib.split_real_and_imaginary does for a rule"
            )
