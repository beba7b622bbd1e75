"""The state that a frozen parameter would start from, made when `opt.state` is asked for it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from optimcore.arrays.memory import native_dtype, place_of
from optimcore.arrays.namespace import is_array
from optimcore.optimizers.state import initial, recoding
from optimcore.optimizers.state.flat import Address, FlatState, own_copy
from optimcore.optimizers.state.restart import equal
from optimcore.params import checks


class FirstValues:
    """An array that was handed out becomes the live one, so that what is written to it counts."""

    def __init__(self) -> None:
        self._template: FlatState | None = None
        self._shown: dict[int, dict[str, tuple[Any, Any]]] = {}
        """By parameter and key, each such array, and its first values."""

    def of_parameter(
        self, state: FlatState, dynamic_args: Sequence[float], position: int
    ) -> dict[str, Any]:
        """As `FlatState.of_parameter`, frozen or not, with the moments decoded."""
        if position not in state.frozen:
            own = state.of_parameter(position)
        else:
            first = self._template_for(state, dynamic_args).of_parameter(position)
            own = {key: self._handed_out(position, key, leaf) for key, leaf in first.items()}
        return {key: recoding.shown(leaf) for key, leaf in own.items()}

    def of_rule(self, state: FlatState, dynamic_args: Sequence[float]) -> list[Any]:
        """Return each group's state, as if no parameter were frozen, with the moments decoded."""
        if not state.frozen:
            return recoding.shown_in(state.whole().rule)  # type: ignore[no-any-return]
        full = self._template_for(state, dynamic_args)
        live = dict(zip(state.addresses, state.leaves(), strict=True))
        entries = zip(full.addresses, full.owners, full.leaves(), strict=True)
        leaves = [
            self._handed_out(owner, address.key, leaf)
            if owner in state.frozen and not full.is_coded(i)
            else live.get(address, leaf)
            for i, (address, owner, leaf) in enumerate(entries)
        ]
        return recoding.shown_in(full.whole(leaves).rule)  # type: ignore[no-any-return]

    def _template_for(self, state: FlatState, dynamic_args: Sequence[float]) -> FlatState:
        made = self._template
        if made is None or made.function is not state.function or made.specs is not state.specs:
            arrays = checks.checked_parameters(state.parameters)
            whole = initial.unallocated(state.function, dynamic_args, arrays)
            owners = initial.owners_of(state.function, dynamic_args, arrays)
            made = self._template = FlatState(whole, state.function, state.specs, owners)
        return made

    def _handed_out(self, position: int, key: str, first: Any) -> Any:
        if not is_array(first):
            return first
        if key == "average":  # It follows the weights until the first gradient.
            return own_copy(first)
        shown = self._shown.setdefault(position, {})
        if key not in shown or checks.spec_of(shown[key][0]) != checks.spec_of(first):
            # NumPy's zeros take no memory until they are written to.
            is_zeros = isinstance(first, np.ndarray) and not first.any()
            made = place_of(first).zeros(first.shape, native_dtype(first)) if is_zeros else None
            shown[key] = own_copy(first) if made is None else made, first
        return shown[key][0]

    def of_frozen(self, state: FlatState) -> dict[Address, Any]:
        """Return the arrays that were handed out for the parameters that are still frozen."""
        return {
            Address(state.parameters.names[position], None, key): array
            for position in state.frozen.intersection(self._shown)
            for key, (array, _) in self._shown[position].items()
        }

    def written(self, state: FlatState) -> set[int]:
        """Return the frozen parameters whose arrays no longer hold their first values."""
        return {
            position
            for position in state.frozen.intersection(self._shown)
            if not all(equal(*pair) for pair in self._shown[position].values())
        }

    def release(self, state: FlatState) -> None:
        """Let go of all that `state` has no more use for."""
        self._template = None
        self._shown = {i: shown for i, shown in self._shown.items() if i in state.frozen}
