"""`opt.param_groups`, and assignments to hyperparameters."""

import functools
import operator
import weakref
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import optree
from array_api_compat import is_torch_array

from optimcore.optimizers.locking import synchronized
from optimcore.optimizers.options import LOCAL
from optimcore.optimizers.read_only import Loan, ReadOnlyList
from optimcore.optimizers.rule import is_real
from optimcore.optimizers.step.stepper import Stepper
from optimcore.params import checks
from optimcore.params.forms import dotted

_EDITED = (
    "param_groups[{}]['params'] was edited, which cannot change what is trained; the edit is "
    "dropped. Call add_param_group({{'params': [...]}}), or make a new optimizer"
)
_NO_RATE = (
    "a ready transformation shows no lr; pass a function and its hyperparameters, as in "
    "Optimizer(params, optimcore.adam, dict(learning_rate=1e-3))"
)


def same(a: Any, b: Any) -> bool:
    """Whether two values of a hyperparameter are known to be equal."""
    if isinstance(a, tuple | list) and isinstance(b, tuple | list):
        return len(a) == len(b) and all(map(same, a, b))
    is_plain = all(isinstance(x, float | int | str) or is_real(x) for x in (a, b))
    return a is b or (is_plain and bool(a == b))


def assign_to_all(stepper: Stepper, name: str, value: Any) -> None:
    """Set an argument of every group, unless that would erase a difference between them."""
    hyperparameters = stepper.hyperparameters
    groups = range(len(hyperparameters.given))
    for group in groups[1:]:
        first, other = hyperparameters.value(0, name), hyperparameters.value(group, name)
        if not same(first, other):
            raise ValueError(
                f"{name} is {first!r} in group 0 and {other!r} in group {group}, and one value "
                f"would replace both; write `for group in opt.param_groups: group[{name!r}] = ...`"
            )
    _assign(stepper, groups, {name: value})


def _assign(stepper: Stepper, groups: range, values: Mapping[str, Any]) -> None:
    hyperparameters = stepper.hyperparameters
    rule = hyperparameters.rule
    for name in rule.seeds.intersection(values):
        for group in groups:
            _check_seed(stepper, group, name, values[name])
    if len(values) == 1 and rule.rate and rule.rate in values:
        hyperparameters.assign_rate(groups, values[rule.rate], stepper.steps)
    else:
        hyperparameters.assign(dict.fromkeys(groups, values), stepper.steps)


def _check_seed(stepper: Stepper, group: int, name: str, value: Any) -> None:
    """Refuse a new value for an argument that has already filled the state."""
    hyperparameters = stepper.hyperparameters
    if same(value, hyperparameters.value(group, name)):
        return
    members = (i for i, own in enumerate(stepper.parameters.group_of) if own == group)
    # The class `Rprop` reads its rate at each parameter's first gradient.
    if name != "lr" or all(stepper.state.of_parameter(i).get("step") for i in members):
        raise ValueError(
            f"{name} only fills the first state of {hyperparameters.rule.name}, so a new value "
            "would have no effect now; give it to the constructor, and use no scheduler for it"
        )


def _in_given_order(tree: Any) -> Iterator[Any]:
    """Yield the leaves as they were listed. Tree functions sort a dict's keys."""
    for node in optree.tree_leaves(tree, lambda x: isinstance(x, dict)):
        yield from _in_given_order(list(node.values())) if isinstance(node, dict) else [node]


class ParamGroups(ReadOnlyList):
    """The list `param_groups`."""

    refusal = (
        "the list param_groups cannot be edited; call add_param_group, or assign to a group's "
        "keys, as in param_groups[0]['lr'] = 0.1"
    )


class ParamGroup(MutableMapping[str, Any]):
    """One entry of `param_groups`: a dict whose assignments are checked and take effect."""

    optimizer: Any

    def __init__(self, optimizer: Any, index: int) -> None:
        self._stepper, self._lock, self.index = optimizer._stepper, optimizer._lock, index
        # A cycle would keep the state's memory until the next garbage collection.
        self._optimizer = weakref.ref(optimizer)

    def _owner(self) -> Any:
        return vars(self).get("optimizer") or self._optimizer()

    def __reduce__(self) -> Any:
        if (optimizer := self._owner()) is None:
            return dict, (dict(self),)
        return object.__new__, (ParamGroup,), {"optimizer": optimizer, "index": self.index}

    @functools.cached_property
    def _stepper(self) -> Stepper:
        """An unpickled group finds the stepper at its first use, when the optimizer is whole."""
        return self.optimizer._stepper  # type: ignore[no-any-return]

    @functools.cached_property
    def _lock(self) -> Any:
        return self.optimizer._lock

    @functools.cached_property
    def _tensors(self) -> list[Any] | None:
        """PyTorch's tools, such as `GradScaler`, need its tensors as a list with each one once."""
        parameters = self._stepper.parameters
        if not (parameters.objects and is_torch_array(parameters.objects[0])):
            return None
        return list({id(x): x for x in _in_given_order(parameters.as_given[self.index])}.values())

    @functools.cached_property
    def _named(self) -> dict[str, tuple[str, ...]]:
        """The entry that PyTorch's groups have if their tensors came with names."""
        parameters = self._stepper.parameters
        if not (self._tensors and isinstance(parameters.as_given[self.index], dict)):
            return {}
        paths = (parameters.paths[parameters.position_of(x)] for x in self._tensors)
        return {"param_names": tuple(map(dotted, paths))}

    def __getitem__(self, key: str) -> Any:
        hyperparameters = self._stepper.hyperparameters
        if key == "params":
            return self._params()
        name = hyperparameters.rule.rate if key == "lr" else key
        if name in hyperparameters.rule.arguments or name in hyperparameters.given[self.index]:
            return hyperparameters.value(self.index, name)
        labels = hyperparameters.labels[self.index]
        if key == "lr" and hyperparameters.rule.is_ready:
            raise KeyError(_NO_RATE)
        return labels[key] if key in labels else list(self._named[key])

    @synchronized
    def _params(self) -> Any:
        """Return the container that plain arrays are read from at each step, or else a copy."""
        parameters, optimizer = self._stepper.parameters, self._owner()
        tree = (parameters.as_given if parameters.objects else parameters.trees)[self.index]
        if self._tensors is not None:
            tree = list(self._tensors)
        if optimizer is None or (not parameters.objects and tree is parameters.sources[self.index]):
            return tree
        if loan := optimizer._loans.get(self.index):
            if parameters.objects:
                return loan.tree
            optimizer._loans.pop(self.index).check()  # The model may hold other arrays by now.
        tree = optree.tree_map(lambda x: x, tree)
        optimizer._lend(self.index, Loan(tree, _EDITED.format(self.index)))
        return tree

    @synchronized
    def __setitem__(self, key: str, value: Any) -> None:
        hyperparameters = self._stepper.hyperparameters
        if key == "lr" and hyperparameters.rule.rate not in hyperparameters.rule.seeds:
            groups = range(self.index, self.index + 1)
            hyperparameters.assign_rate(groups, value, self._stepper.steps)
        else:
            self.update({key: value})

    @synchronized
    def update(self, other: Any = (), /, **keywords: Any) -> None:
        """Set several keys, or none if one is refused."""
        hyperparameters = self._stepper.hyperparameters
        values = dict(other, **keywords)
        if "params" in values and not self._are_held(values.pop("params")):
            raise ValueError("a group's parameters cannot be replaced; make a new optimizer")
        arguments, labels = hyperparameters.split(values, hyperparameters.labels[self.index])
        if not labels.keys().isdisjoint(LOCAL):
            self._try_labels(hyperparameters.labels[self.index] | labels, arguments)
        if arguments:
            _assign(self._stepper, range(self.index, self.index + 1), arguments)
        hyperparameters.set_labels(self.index, hyperparameters.labels[self.index] | labels)

    def _are_held(self, params: Any) -> bool:
        """accelerate assigns a group's tensors again, after swapping any that it has replaced."""
        held = self._tensors
        is_alike = held is not None and isinstance(params, list) and len(params) == len(held)
        return is_alike and all(map(operator.is_, params, held or ()))

    def _try_labels(self, labels: dict[str, Any], arguments: dict[str, Any]) -> None:
        """Raise if the rule or another option cannot go with the options among them."""
        stepper, trial = self._stepper, self._stepper.hyperparameters.copy()
        trial.set_labels(self.index, labels)
        if trial.options_of(self.index) != stepper.hyperparameters.options_of(self.index):
            trial.assign({self.index: arguments}, stepper.steps)
            stepper.state_for(checks.checked_parameters(stepper.parameters), trial)

    @synchronized
    def __delitem__(self, key: str) -> None:
        hyperparameters = self._stepper.hyperparameters
        labels = dict(hyperparameters.labels[self.index])
        if key in self and key not in labels:
            raise ValueError(f"{key!r} cannot be removed from a group")
        del labels[key]
        if key in LOCAL:
            self._try_labels(labels, {})
        hyperparameters.set_labels(self.index, labels)

    def __iter__(self) -> Iterator[str]:
        hyperparameters = self._stepper.hyperparameters
        given, labels = hyperparameters.given[self.index], hyperparameters.labels[self.index]
        arguments = hyperparameters.rule.arguments
        return iter({"params": None, **self._named, **arguments, **given, **labels})

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(dict(self))
