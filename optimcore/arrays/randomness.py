"""Random numbers as a pure function of a key and a count, so that a run resumes exactly.

An element's bits are Threefry's for its index. That is array code, so it fuses, runs under
`jax.jit`, and gives the same bits on every library, layout and sharding.
"""

from __future__ import annotations  # Naming `np.random` would import it, at some cost.

import functools
import math
import numbers
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeAlias

import numpy as np

from optimcore.arrays import namespace, pytrees
from optimcore.arrays.control import call
from optimcore.arrays.memory import place_of, to_numpy
from optimcore.arrays.namespace import Array, Scalar, Symbolic, astype, dtype_name, library_of
from optimcore.arrays.threefry import threefry
from optimcore.arrays.wording import brief

Key: TypeAlias = int | Any
"""An integer, a key of JAX's, or pairs of uint32 words with the high one first, as in JAX's."""

# A fused step and a checkpoint hold whole numbers exactly up to here.
KEY_LIMIT = 2**53

first_position = ContextVar("first_position", default=0)
"""How many of the model's leaves precede those that the running rule was given.

Each position has its own stream, so groups and leaves that share a key do not share their noise.
"""

position_watcher = ContextVar[Callable[[], Any] | None]("position_watcher", default=None)
"""If set, it is called before a position is used. A trace of one leaf for many must stop there."""

_LOW_WORD = 2**32 - 1
_SPREAD = 0x9E3779B9
"""2**32 over the golden ratio. Its multiples keep a key's positions far from nearby keys'."""

_BLOCK = 2**15
"""An eager draw makes some 170 temporaries. Of this many elements, they stay in the cache."""


def next_position() -> int:
    """Return the position of the running rule's first leaf, to tell its stream from others'."""
    if watcher := position_watcher.get():
        watcher()
    return first_position.get()


def check_key(name: str, value: Any, is_secret: bool = False) -> Key:
    """Check a key or a seed, and return a Python integer or NumPy's words. A tracer passes."""
    if namespace.is_array(value):
        value = _untyped(value)
        kind = dtype_name(value.dtype)
        is_words = kind == "uint32" and tuple(value.shape) in ((2,), (4,))
        if is_words or (value.ndim == 0 and kind.startswith(("int", "uint"))):
            if _is_traced(value):
                return value
            if is_words:
                return to_numpy(value).copy()
            value = int(to_numpy(value))
    expected = f"{name} must be an integer in [0, 2**53), such as {name}=0, or a JAX key"
    shown = "<hidden>" if is_secret else repr(value)
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{expected}, not {type(value).__name__} {shown}")
    if isinstance(value, Symbolic):
        return value
    if not 0 <= int(value) < KEY_LIMIT:
        raise ValueError(f"{expected}, not {shown}")
    return int(value)


def check_count(count: Any) -> Scalar:
    """Check that a count of draws is an integer, of any library and traced or not."""
    is_scalar = namespace.is_array(count) and count.ndim == 0
    is_int = isinstance(count, int) and not isinstance(count, bool)
    if not is_int and not (is_scalar and dtype_name(count.dtype).startswith(("int", "uint"))):
        raise TypeError(
            f"count must be an integer, such as the number of steps, not {brief(count)}"
        )
    return count


def draw_like(
    tree: Any, key: Key, count: Scalar, sampler: str = "normal", first: int | None = None
) -> Any:
    """Return random arrays with the shapes, dtypes and devices of the leaves of `tree`.

    Args:
        tree: Gives the form. Its values are not read.
        key: Names the stream.
        count: The position in the stream, an integer.
        sampler: `"normal"` (variance 1, which a complex number's parts share), `"uniform"`
            (from 0 to 1) or `"rademacher"` (-1 or 1).
        first: The first leaf's position in the model, if that is not `first_position`.
    """
    if sampler not in _SAMPLERS:
        raise ValueError(f"sampler must be one of {', '.join(_SAMPLERS)}, not {brief(sampler)}")
    (key_high, key_low, *more), (count_high, count_low) = _words(key), _words(count)
    stream = key_high + count_high

    def draw(position: int, leaf: Any) -> Array:
        if namespace.is_number(leaf):
            return call(_draw_number, sampler, key, count, position)
        high = _wrapped(stream + _wrapped(position * _SPREAD))

        def values(index: Array) -> Array:
            xp = library_of(index)
            lap = high if index.dtype == xp.int32 else astype(index >> 32, xp.int32) ^ high
            bits = threefry((lap, key_low), (astype(index, xp.int32), count_low))
            if more:
                bits = threefry((more[0], more[1]), bits)
            return astype(_SAMPLERS[sampler](*bits, dtype_name(leaf.dtype)), leaf.dtype)

        xp, size = library_of(leaf), math.prod(leaf.shape)
        index = namespace.flat_index(leaf, xp.int32 if size <= 2**32 else xp.int64)
        if size <= _BLOCK or not _is_eager_on_cpu(index):
            return values(index)
        flat = xp.reshape(index, (-1,))
        blocks = [values(flat[start : start + _BLOCK]) for start in range(0, size, _BLOCK)]
        return xp.reshape(xp.concat(blocks), leaf.shape)

    leaves, structure = pytrees.flatten(tree)
    first = next_position() if first is None else first
    with np.errstate(over="ignore"):  # NumPy's scalars warn when they wrap.
        return structure.unflatten(draw(*each) for each in enumerate(leaves, first))


def split_key(key: Key, number: int, first: int = 0, count: int = 0) -> tuple[int, ...]:
    """Return `number` independent keys, made from `key`, after passing over `first` of them."""
    source = generator(key, count) if count else generator(key)
    return tuple(source.integers(KEY_LIMIT, size=first + number)[first:].tolist())


def secret_key() -> Array:
    """Return a key that nobody can guess or search for: 128 bits, as four words."""
    import secrets  # It loads OpenSSL, which nothing else needs.

    return np.array([secrets.randbits(32) for _ in range(4)], np.uint32)


def generator(key: Any, *path: Scalar) -> np.random.Generator:
    """Return NumPy's generator for a key and some counts, to make keys and the host's samples."""
    try:
        words = [int(word) for word in key] if getattr(key, "ndim", 0) else int(key)
        seed = np.random.SeedSequence(words, spawn_key=[int(part) for part in path])
    except TypeError as error:
        raise TypeError(
            "these keys or samples are made on the host, so they cannot be drawn under jax.jit "
            "from a traced key; pass a Python integer, or use tree.random_like with a named sampler"
        ) from error
    return np.random.default_rng(seed)


def _is_traced(value: Any) -> bool:
    jax = sys.modules.get("jax")
    return isinstance(value, Symbolic) or (jax is not None and isinstance(value, jax.core.Tracer))


def _is_eager_on_cpu(array: Array) -> bool:
    return not _is_traced(array) and str(place_of(array)) in ("numpy", "torch on cpu")


def _untyped(key: Array) -> Array:
    is_typed = str(key.dtype).startswith("key<")
    return sys.modules["jax"].random.key_data(key) if is_typed else key


def _wrapped(integer: Scalar) -> Scalar:
    """Return the low 32 bits, as int32 reads them."""
    if namespace.is_number(integer):
        return ((integer & _LOW_WORD) ^ 2**31) - 2**31
    return astype(integer, library_of(integer).int32)


def _words(value: Any) -> tuple[Scalar, ...]:
    """Return a key's or a count's words, the high one first. Those of a real array are numbers."""
    if namespace.is_array(value):
        if isinstance(value, Symbolic) and value.ndim:  # type: ignore[attr-defined]
            return call(_words, value)  # type: ignore[no-any-return]
        value = _untyped(value)
        value = value if _is_traced(value) else to_numpy(value).tolist()
    if isinstance(value, list) or (namespace.is_array(value) and value.ndim):
        return tuple(map(_wrapped, value))
    is_narrow = namespace.is_array(value) and value.dtype.itemsize < 8
    return 0 if is_narrow else _wrapped(value >> 32), _wrapped(value)


def _draw_number(sampler: str, key: Key, count: int, position: int) -> Scalar:
    drawn = draw_like(np.zeros(()), key, count, sampler, position)
    return drawn if _is_traced(drawn) else float(drawn)


def _as_floats(words: Array, dtype: str) -> Array:
    is_narrow = dtype in ("float16", "bfloat16", "float32", "complex64")
    return astype(words, library_of(words).float32 if is_narrow else namespace.widest_float(words))


def _uniform(x: Array, y: Array, dtype: str) -> Array:
    """Take only as many bits as a float holds, so that none is rounded up to 1."""
    head = _as_floats(x & 2**24 - 1, dtype) * 2.0**-24
    is_wide = dtype_name(head.dtype) == "float64"
    return head + _as_floats(y & 2**29 - 1, dtype) * 2.0**-53 if is_wide else head


def _normal(x: Array, y: Array, dtype: str) -> Array:
    """Box and Muller's method: a Rayleigh radius times the sine of a uniform angle."""
    xp = library_of(x)
    logarithm = xp.log((_as_floats(x & 2**31 - 1, dtype) + 0.5) * 2.0**-31)
    if dtype.startswith("complex"):
        angle = _as_floats(y, dtype) * (math.pi * 2.0**-31)
        turned = astype(angle, xp.complex64 if angle.dtype == xp.float32 else xp.complex128)
        return xp.sqrt(-logarithm) * xp.exp(turned * 1j)
    # Half a turn has all the sine's values, and there a few terms of its series are exact.
    angle = _as_floats(y, dtype) * (math.pi * 2.0**-32)
    square, terms = angle * angle, 6 if angle.dtype == xp.float32 else 10
    series = [(-1) ** n / math.factorial(2 * n + 1) for n in reversed(range(terms))]
    sine = angle * functools.reduce(lambda total, term: total * square + term, series)
    return xp.sqrt(logarithm * -2.0) * sine


_SAMPLERS: dict[str, Callable[[Array, Array, str], Array]] = {
    "normal": _normal,
    "uniform": _uniform,
    "rademacher": lambda x, y, dtype: _as_floats((x >> 31) | 1, dtype),
}
