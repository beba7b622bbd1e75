"""The entries of `opt.param_groups`."""

import functools
import weakref
from collections.abc import Iterator, MutableMapping
from typing import Any

from optimcore.optimizers.locking import synchronized
from optimcore.optimizers.step.stepper import Stepper


class ParamGroup(MutableMapping[str, Any]):
    """One entry of `param_groups`: a dict whose assignments are checked and take effect."""

    optimizer: Any

    def __init__(self, optimizer: Any, index: int) -> None:
        self._stepper, self._lock, self.index = optimizer._stepper, optimizer._lock, index
        # A cycle would keep the state's memory until the next garbage collection.
        self._optimizer = weakref.ref(optimizer)

    def __reduce__(self) -> Any:
        if (optimizer := vars(self).get("optimizer") or self._optimizer()) is None:
            return dict, (dict(self),)
        return object.__new__, (ParamGroup,), {"optimizer": optimizer, "index": self.index}

    @functools.cached_property
    def _stepper(self) -> Stepper:
        """An unpickled group finds the stepper at its first use, when the optimizer is whole."""
        return self.optimizer._stepper  # type: ignore[no-any-return]

    @functools.cached_property
    def _lock(self) -> Any:
        return self.optimizer._lock

    def __getitem__(self, key: str) -> Any:
        hyperparameters = self._stepper.hyperparameters
        if key == "params":
            return self._stepper.parameters.trees[self.index]
        name = hyperparameters.rule.rate if key == "lr" else key
        if name in hyperparameters.rule.arguments or name in hyperparameters.given[self.index]:
            return hyperparameters.value(self.index, name)
        return hyperparameters.labels[self.index][key]

    @synchronized
    def __setitem__(self, key: str, value: Any) -> None:
        if key == "lr":
            groups = range(self.index, self.index + 1)
            self._stepper.hyperparameters.assign_rate(groups, value, self._stepper.steps)
        else:
            self.update({key: value})

    @synchronized
    def update(self, other: Any = (), /, **keywords: Any) -> None:
        """Set several keys, or none if one is refused."""
        hyperparameters = self._stepper.hyperparameters
        values = dict(other, **keywords)
        if "params" in values:
            raise ValueError("a group's parameters cannot be replaced; make a new optimizer")
        names = {key: hyperparameters.argument_for(key) for key in values}
        if arguments := {name: values[key] for key, name in names.items() if name}:
            hyperparameters.assign({self.index: arguments}, self._stepper.steps)
        hyperparameters.labels[self.index] |= {k: values[k] for k in values if not names[k]}

    def __delitem__(self, key: str) -> None:
        labels = self._stepper.hyperparameters.labels[self.index]
        if key in self and key not in labels:
            raise ValueError(f"{key!r} cannot be removed from a group")
        del labels[key]

    def __iter__(self) -> Iterator[str]:
        hyperparameters = self._stepper.hyperparameters
        given, labels = hyperparameters.given[self.index], hyperparameters.labels[self.index]
        return iter({"params": None, **hyperparameters.rule.arguments, **given, **labels})

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(dict(self))
