"""`opt.state` of a class: a live view of each parameter's own state."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import optree

from optimcore.arrays.namespace import is_array
from optimcore.optimizers.locking import synchronized
from optimcore.optimizers.read_only import STATE_ADVICE, ReadOnlyMapping
from optimcore.params.checks import spec_of
from optimcore.transforms.mistakes import CLASS_FORM

if TYPE_CHECKING:
    from optimcore.optimizers.step.stepper import Stepper


class OwnState(ReadOnlyMapping, dict[str, Any]):
    """One parameter's state. Its arrays are the live ones."""

    refusal = (
        f"the entries of state cannot be replaced, added or removed; {STATE_ADVICE}. {CLASS_FORM}"
    )


# Tree functions take a subclass of `dict` for a leaf. What they build from this one is a dict.
optree.register_pytree_node(
    OwnState,
    lambda state: ([state[key] for key in sorted(state)], tuple(sorted(state)), sorted(state)),
    lambda keys, values: dict(zip(keys, values, strict=True)),
    namespace=vars(optree.registry)["__GLOBAL_NAMESPACE"],
)


class StateByParameter(ReadOnlyMapping, Mapping[Any, dict[str, Any]]):
    """Reading one entry takes no time for the other parameters."""

    refusal = OwnState.refusal

    def __init__(self, stepper: "Stepper", lock: Any) -> None:
        self._stepper, self._lock = stepper, lock

    @synchronized
    def __getitem__(self, key: Any) -> dict[str, Any]:
        stepper = self._stepper
        position = stepper.parameters.position_of(key)
        data = stepper.parameters.data_of(position)
        spec = spec_of(data) if is_array(data) else None
        if spec != stepper.state.specs[position] or not stepper.is_up_to_date():
            stepper.current_state()
        dynamic_args = stepper.hyperparameters.dynamic_args
        return OwnState(stepper.first_values.of_parameter(stepper.state, dynamic_args, position))

    def __iter__(self) -> Iterator[str]:
        return iter(self._stepper.parameters.names)

    def __len__(self) -> int:
        return len(self._stepper.parameters.names)

    def __repr__(self) -> str:
        return repr(dict(self))
