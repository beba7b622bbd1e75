"""The state of `LBFGS` in PyTorch's layout: flat vectors, and lists of them, oldest first.

PyTorch keeps it all under the first parameter. Ours is by parameter, and its history is a ring.
"""

from collections.abc import Iterable
from typing import Any

import torch

from optimcore.optimizers.state import snapshot

_VECTORS = {"d": "d", "prev_grad": "prev_flat_grad"}
_RINGS = ("old_stps", "old_dirs")
_NUMBERS = {"func_evals": int, "n_iter": int, "t": float, "H_diag": float}


def _rows(count: int, oldest: int, size: int) -> list[int]:
    return [(row + oldest * (count >= size)) % size for row in range(min(count, size))]


def _default_max_eval(group: dict[str, Any]) -> Any:
    return group.get("max_iter", 0) * 5 // 4


def _flat(parts: Iterable[Any]) -> Any:
    return torch.cat([(torch.view_as_real(x) if x.is_complex() else x).flatten() for x in parts])


def _split(flat: Any, tensors: list[Any]) -> list[Any]:
    """Undo `_flat` along the last axis."""
    sizes = [x.numel() * (1 + x.is_complex()) for x in tensors]
    if flat.shape[-1] != sum(sizes):
        snapshot.refuse([f"it is for {flat.shape[-1]} weights, and there are {sum(sizes)}"])
    return [
        (torch.complex(part[..., ::2], part[..., 1::2]) if x.is_complex() else part).reshape(
            (*flat.shape[:-1], *x.shape)
        )
        for x, part in zip(tensors, flat.split(sizes, -1), strict=True)
    ]


def to_torch(
    state: dict[int, dict[str, Any]], shared: dict[str, Any], group: dict[str, Any]
) -> dict[int, dict[str, Any]]:
    """Return PyTorch's `"state"`. What it holds is taken out of `shared`."""
    group["max_eval"] = group["max_eval"] or _default_max_eval(group)
    ro, own = shared.pop("ro"), state.values()
    rows = _rows(shared.pop("num_old"), shared["oldest"], len(ro))
    entry = {key: shared.pop(key) for key in _NUMBERS} | {"ro": [ro[row] for row in rows]}
    entry |= {theirs: _flat(x[ours] for x in own) for ours, theirs in _VECTORS.items()}
    entry |= {key: [_flat(x[key][row] for x in own) for row in rows] for key in _RINGS}
    return {0: entry}


def from_torch(
    state: dict[Any, dict[str, Any]],
    shared: dict[str, Any],
    group: dict[str, Any],
    tensors: dict[Any, Any],
) -> dict[Any, dict[str, Any]]:
    """Undo `to_torch`, and fill in `shared`."""
    if group.get("line_search_fn") and group.get("max_eval") == _default_max_eval(group):
        group["max_eval"] = None  # As PyTorch's does, this limit lets a search pass it by one call.
    entry = state.get(next(iter(tensors)), {})
    if entry.keys() <= {"func_evals", "n_iter"}:  # No iteration has begun.
        return {}
    needed = (*_NUMBERS, *_VECTORS.values(), *_RINGS, "ro")
    snapshot.refuse([f"{key!r} is missing" for key in needed if key not in entry])
    size, count, like = group["history_size"], len(entry["ro"]), list(tensors.values())
    if count > size or any(len(entry[key]) != count for key in _RINGS):
        snapshot.refuse([f"its history does not suit history_size={size}"])
    rows = _rows(count, shared.setdefault("oldest", 0), size)

    def ring(items: list[Any], shape: tuple[int, ...]) -> Any:
        result = entry["d"].new_zeros((size, *shape))
        for row, item in zip(rows, items, strict=True):
            result[row] = item
        return result

    shared |= {key: kind(entry[key]) for key, kind in _NUMBERS.items()}
    shared |= {"num_old": count, "ro": ring(entry["ro"], ())}
    parts = {ours: _split(entry[theirs], like) for ours, theirs in _VECTORS.items()}
    parts |= {key: _split(ring(entry[key], entry["d"].shape), like) for key in _RINGS}
    return {index: {key: x[i] for key, x in parts.items()} for i, index in enumerate(tensors)}
