"""Random numbers as a pure function of a key and a count, so that a run resumes exactly.

They are drawn on the host in float64, so every library, device and dtype gets the same ones.
"""

from __future__ import annotations  # Naming `np.random` would import it, at some cost.

import math
import numbers
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np
import optree

from optimcore.arrays.control import call
from optimcore.arrays.memory import Place, place_of
from optimcore.arrays.namespace import Array, Scalar, Symbolic, dtype_name, is_array, is_number
from optimcore.arrays.wording import brief

# A fused step and a checkpoint hold whole numbers exactly up to here.
KEY_LIMIT = 2**53

first_position = ContextVar("first_position", default=0)
"""How many of the model's leaves precede those that the running rule was given.

Each position has its own stream, so groups and leaves that share a key do not share their noise.
"""

_SAMPLERS: dict[str, Callable[[np.random.Generator, tuple[int, ...]], Any]] = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "uniform": lambda rng, shape: rng.random(shape),
    "rademacher": lambda rng, shape: 2.0 * rng.integers(2, size=shape) - 1.0,
}


def check_key(name: str, value: Any, is_secret: bool = False) -> int:
    """Check a key or a seed, and return it as a Python integer. A tracer passes."""
    if isinstance(value, Symbolic):
        return value  # type: ignore[return-value]
    if is_array(value) and value.ndim == 0 and dtype_name(value.dtype).startswith(("int", "uint")):
        value = int(value)
    expected = f"{name} must be an integer in [0, 2**53), such as {name}=0"
    shown = "<hidden>" if is_secret else repr(value)
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{expected}, not {type(value).__name__} {shown}")
    if not 0 <= int(value) < KEY_LIMIT:
        raise ValueError(f"{expected}, not {shown}")
    return int(value)


def draw_like(tree: Any, key: Scalar, count: Scalar, sampler: str = "normal") -> Any:
    """Return random arrays with the shapes, dtypes and devices of the leaves of `tree`.

    Args:
        tree: Gives the form. Its values are not read.
        key: An integer that names the stream.
        count: The position in the stream. A fused step draws anew as it advances.
        sampler: `"normal"` (variance 1, which a complex number's parts share), `"uniform"`
            (from 0 to 1) or `"rademacher"` (-1 or 1).
    """
    if sampler not in _SAMPLERS:
        raise ValueError(f"sampler must be one of {', '.join(_SAMPLERS)}, not {brief(sampler)}")

    def draw(position: int, leaf: Any) -> Array:
        if is_number(leaf):
            return call(_draw_number, sampler, key, count, position)
        place = leaf.place if isinstance(leaf, Symbolic) else place_of(leaf)  # type: ignore[attr-defined]
        form = tuple(leaf.shape), leaf.dtype, place
        return call(_draw_array, sampler, key, count, position, *form)

    leaves, structure = optree.tree_flatten(tree)
    return structure.unflatten(draw(*each) for each in enumerate(leaves, first_position.get()))


def split_key(key: int, number: int, first: int = 0) -> tuple[int, ...]:
    """Return `number` independent keys, made from `key`, after passing over `first` of them."""
    return tuple(generator(key).integers(KEY_LIMIT, size=first + number)[first:].tolist())


def secret_key() -> Array:
    """Return a key that nobody can guess or search for: 128 bits, as four words."""
    import secrets  # It loads OpenSSL, which nothing else needs.

    return np.array([secrets.randbits(32) for _ in range(4)], np.uint32)


def generator(key: Scalar, *path: Scalar) -> np.random.Generator:
    """Return NumPy's generator for a key and some counts. Each combination is independent."""
    try:
        words = [int(word) for word in key] if getattr(key, "ndim", 0) else int(key)
        seed = np.random.SeedSequence(words, spawn_key=[int(part) for part in path])
    except TypeError as error:
        raise TypeError(
            "random numbers are drawn on the host from an integer key and count, "
            "so they cannot be drawn under jax.jit; call the rule outside it"
        ) from error
    return np.random.default_rng(seed)


def _draw_number(sampler: str, key: int, count: int, position: int) -> float:
    return float(_SAMPLERS[sampler](generator(key, position, count), ()))


def _draw_array(
    sampler: str,
    key: int,
    count: int,
    position: int,
    shape: tuple[int, ...],
    dtype: Any,
    place: Place,
) -> Array:
    rng = generator(key, position, count)
    values = _SAMPLERS[sampler](rng, shape)
    if sampler == "normal" and dtype_name(dtype).startswith("complex"):
        values = (values + 1j * rng.standard_normal(shape)) / math.sqrt(2)
    with place.activated():
        return place.copy(np.asarray(values), dtype)
