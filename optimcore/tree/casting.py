"""The dtypes of trees."""

import functools
from typing import Any

from optimcore.arrays import namespace, pytrees
from optimcore.arrays.namespace import Array, astype, dtype_beside, dtype_name, is_number
from optimcore.arrays.wording import brief
from optimcore.tree.core import Tree, leaves, map, map_present


def cast(tree: Tree, dtype: Any) -> Tree:
    """Return `tree` in `dtype`, a name or any library's dtype. `None` changes nothing."""
    if dtype is None:
        return tree
    return map(lambda x: x if is_number(x) else astype(x, dtype_beside(x, dtype)), tree)


def cast_like(tree: Tree, other_tree: Tree) -> Tree:
    """Return `tree` with the dtypes of `other_tree`. Leaves that have them are not copied."""
    return map_present(
        lambda x, like: x if is_number(like) else astype(x, like.dtype), tree, other_tree
    )


def dtype(tree: Tree, mixed_dtype_handler: str | None = None) -> Any:
    """Return the dtype of a tree's leaves, or the default float if it has none.

    Args:
        tree: The arrays.
        mixed_dtype_handler: What to return if they differ. `"promote"` gives the dtype that their
            library promotes them to, `"highest"` the one among them that all others promote to,
            `"lowest"` the one that promotes to all others, and `None` an error.
    """
    xp = namespace.array_namespace(tree)

    def dtype_of(leaf: Array) -> Any:
        return (xp.asarray(leaf) if is_number(leaf) else leaf).dtype

    def in_order(first: Any, second: Any) -> tuple[Any, Any]:
        promoted = xp.result_type(first, second)
        if promoted not in (first, second):
            raise ValueError(
                f"neither of {dtype_name(first)} and {dtype_name(second)} promotes to the other; "
                'for a dtype that holds both, pass mixed_dtype_handler="promote"'
            )
        return (first, second) if promoted == second else (second, first)

    handlers = {
        "promote": xp.result_type,
        "highest": lambda first, second: in_order(first, second)[1],
        "lowest": lambda first, second: in_order(first, second)[0],
    }
    if mixed_dtype_handler is not None and mixed_dtype_handler not in handlers:
        raise ValueError(
            f"mixed_dtype_handler must be None or one of {', '.join(handlers)}, "
            f"not {brief(mixed_dtype_handler)}"
        )
    dtypes = [dtype_of(leaf) for leaf in leaves(tree) or [0.0]]
    if mixed_dtype_handler is not None:
        return functools.reduce(handlers[mixed_dtype_handler], dtypes)
    for path, found in zip(pytrees.paths(tree), dtypes, strict=False):
        if found != dtypes[0]:
            raise ValueError(
                f"the leaf at {path} is {dtype_name(found)}, but the first is "
                f"{dtype_name(dtypes[0])}; pass a mixed_dtype_handler to choose"
            )
    return dtypes[0]
