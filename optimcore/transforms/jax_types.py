"""Give a rule's state and updates the types that JAX programs expect, when it runs on JAX's arrays.

Rules keep counts as Python numbers, and return float32 for 16-bit gradients. `jit`, `scan` and
`vmap` want a state of arrays whose types never change. So the outermost rule of a call converts on
the way in and out, and no rule knows of it. JAX is only used if the program has imported it.
"""

import functools
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np
import optree

from optimcore.arrays import pytrees
from optimcore.arrays.context import setting
from optimcore.arrays.namespace import PYTHON_NUMBERS, dtype_name, is_array
from optimcore.tree import Tree

is_off = ContextVar("is_off", default=False)
"""Set within the outermost rule, and by `Optimizer`, whose checkpoints hold counts as numbers."""

_MOST = 2**31 - 1
_MOST_LEVELS = 8  # A tree may contain itself.
_HEADROOM = 2
"""Nesterov's corrections read the count of the step after next."""


def init(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a rule's `init`. JAX's arrays, or their shapes, get a state of distinct arrays."""
    params = args[0] if args else kwargs.get("params")
    if not (jax := _jax_for(params)):
        return function(*args, **kwargs)
    params = jax.tree.map(
        lambda x: jax.numpy.zeros_like(x) if isinstance(x, jax.ShapeDtypeStruct) else x, params
    )
    with setting(is_off, True):
        state = function(params, *args[1:]) if args else function(**kwargs | {"params": params})
    leaves = jax.tree.leaves(params)
    names = {dtype_name(x.dtype) for x in leaves if isinstance(x, jax.Array)}
    real = np.float64 if names & {"float64", "complex128"} else np.float32
    seen = set(map(id, leaves))

    def as_array(x: Any) -> Any:
        if type(x) is int and x > _MOST:  # Only a key starts so high.
            x = np.array(divmod(x, 2**32), np.uint32)
        if type(x) in PYTHON_NUMBERS:
            return jax.numpy.full((), x, {bool: np.bool_, int: np.int32, float: real}[type(x)])
        if isinstance(x, np.ndarray | np.generic):
            return jax.numpy.asarray(x)
        if not isinstance(x, jax.Array):
            return x
        # A buffer cannot be donated twice.
        x = x.copy() if id(x) in seen else x
        seen.add(id(x))
        return jax.lax.convert_element_type(x, x.dtype) if _is_weak(x) else x

    return jax.tree.map(as_array, state)


def update(
    function: Callable[..., Any], is_wide: Callable[[], bool], /, *args: Any, **kwargs: Any
) -> Any:
    """Call a rule's `update`. For JAX's arrays, the state keeps its types and counts saturate.

    `is_wide()` says whether the rule was asked for state of 32 bits or more, which widens optax's
    updates too.
    """
    if not (jax := _jax_for(args[0] if args else kwargs.get("updates"))):
        return function(*args, **kwargs)
    given = dict(zip(("updates", "state", "params"), args, strict=False)) | kwargs
    if "state" not in given:
        return function(*args, **kwargs)
    trees = [given.pop(name, None) for name in ("updates", "state", "params")]

    def typed(grads: Tree, state: Tree, params: Tree) -> tuple[Tree, Tree]:
        plain = _with_plain_counts(jax, state)
        with setting(is_off, True):
            updates, new_state = function(grads, plain, params, *args[3:], **given)
        updates = _narrowed(jax, updates, grads, params, functools.cache(is_wide))
        leaves, structure = jax.tree.flatten(new_state)
        if structure != jax.tree.structure(state):
            return updates, new_state
        triples = zip(leaves, jax.tree.leaves(state), jax.tree.leaves(plain), strict=True)
        return updates, structure.unflatten([_typed_as_before(jax, *each) for each in triples])

    try:
        return typed(*trees)
    except Exception as error:
        if type(error).__name__ != "ShardingTypeError":  # JAX does not export the class.
            raise
    return _on_auto_axes(jax, typed, *trees)


def _on_auto_axes(
    jax: Any, function: Callable[..., Any], grads: Tree, state: Tree, params: Tree
) -> Any:
    """Let the compiler shard what explicit axes cannot, such as a product of sharded matrices."""
    like = grads if params is None else params, state
    shardings = [jax.typeof(x).sharding for x in jax.tree.leaves(like)]
    mesh = next((each.mesh for each in shardings if any(each.spec)), shardings[0].mesh)
    specs = jax.tree.structure(like).unflatten([each.update(mesh=mesh) for each in shardings])
    return jax.sharding.auto_axes(function, out_sharding=specs)(grads, state, params)


def starts_with_numpy(tree: Tree) -> bool:
    """Whether the first leaf of plain containers is NumPy's, told at less cost than a walk."""
    for _ in range(_MOST_LEVELS):
        if type(tree) not in (dict, list, tuple):
            break
        tree = next(iter(tree.values() if type(tree) is dict else tree), None)
    return type(tree) is np.ndarray


def _jax_for(tree: Tree) -> Any:
    """Return JAX, if `tree` holds its arrays and this call is the one that converts."""
    jax: Any = sys.modules.get("jax")
    if jax is None or is_off.get():
        return None
    for leaf in pytrees.iterate(tree):
        if type(leaf) is np.ndarray:
            return None
        if isinstance(leaf, (jax.Array, jax.ShapeDtypeStruct)):
            return jax
        if is_array(leaf):
            return None
    return None


def _is_weak(array: Any) -> bool:
    return bool(getattr(array, "weak_type", False))


def _is_our_state(node: Any) -> bool:
    return optree.is_namedtuple_instance(node) and type(node).__module__.startswith("optimcore.")


def _with_plain_counts(jax: Any, state: Tree) -> Tree:
    """Return `state` with our counts as Python's integers, or as tracers with room to rise."""

    def field(name: str, x: Any) -> Any:
        is_count = isinstance(x, jax.Array) and x.ndim == 0 and x.dtype == np.int32
        if not is_count or name.endswith(("state", "key")):
            return _with_plain_counts(jax, x)
        if not isinstance(x, jax.core.Tracer):
            return int(x)
        count = jax.numpy.minimum(x, _MOST - _HEADROOM)
        # In 64-bit mode, a quotient of int32 would be rounded to float32.
        return count if _is_weak(x) else count.astype(int)

    def node(x: Any) -> Any:
        return x._make(map(field, x._fields, x)) if _is_our_state(x) else x

    return jax.tree.map(node, state, is_leaf=_is_our_state)


def _typed_as_before(jax: Any, new: Any, old: Any, plain: Any) -> Any:
    """Return a leaf of the new state in the type of `old`, which the rule saw as `plain`."""
    jnp = jax.numpy
    if not isinstance(old, jax.Array) or new is old:
        return new
    if new is plain:
        return old
    if plain is not old and type(new) is int:
        new = min(new, _MOST)
    elif plain is not old:  # Give back what was taken for headroom, unless the count restarted.
        taken = old - plain
        new = jnp.where(new < plain, new, jnp.minimum(new, _MOST - taken) + taken)
    # A weak type was a Python number, as in a state that was made for NumPy's arrays.
    if _is_weak(old) or not (type(new) in PYTHON_NUMBERS or is_array(new)):
        return new
    if type(new) in PYTHON_NUMBERS:
        is_exact = type(new) is not float or jnp.issubdtype(old.dtype, np.inexact)
        return jnp.full((), new, old.dtype if is_exact else None)
    if new.dtype == old.dtype and isinstance(new, jax.Array) and not _is_weak(new):
        return new
    # A user's rule may widen its own state on purpose, so only scalars of one kind are narrowed.
    is_scalar = old.ndim == 0 and old.dtype.itemsize >= 4 and new.dtype.kind == old.dtype.kind
    return jax.lax.convert_element_type(new, old.dtype if is_scalar else new.dtype)


def _narrowed(
    jax: Any, updates: Tree, grads: Tree, params: Tree, is_wide: Callable[[], bool]
) -> Tree:
    """Return each update in the dtype that its gradient and its parameter promote to."""
    jnp = jax.numpy
    leaves, structure = jax.tree.flatten(updates, lambda x: x is None)
    others = (jax.tree.flatten(each, lambda x: x is None) for each in (grads, params))
    sources = [found for found, form in others if form == structure]

    def is_float(x: Any) -> bool:
        return is_array(x) and bool(jnp.issubdtype(x.dtype, np.floating))

    def narrowed(u: Any, *likes: Any) -> Any:
        dtypes = [x.dtype for x in likes if x is not None and is_float(x)]
        if not (dtypes and is_float(u)) or u.dtype in dtypes:
            return u
        dtype = jnp.result_type(*dtypes)
        is_narrower = dtype.itemsize < u.dtype.itemsize and not is_wide()
        # Without the parameter, a float64 update may come from float64 state.
        return u.astype(dtype) if is_narrower and (dtype.itemsize == 2 or len(dtypes) > 1) else u

    return structure.unflatten(map(narrowed, leaves, *sources))
