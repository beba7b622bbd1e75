"""The mixin that gives an optimizer PyTorch's interface."""

import functools
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.autograd import profiler
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from optimcore.compat.torch import layout
from optimcore.optimizers import optimizer
from optimcore.optimizers.locking import synchronized
from optimcore.optimizers.state.by_parameter import StateByParameter
from optimcore.optimizers.state.flat import FlatState


def _hooks() -> Any:
    """Make a table of hooks at its first use, so that the mixin needs no constructor."""
    return functools.cached_property(lambda self: OrderedDict())


class StateByTensor(StateByParameter):
    """As in PyTorch, the keys are the parameters that have state."""

    def _tensors(self) -> dict[int, Any]:
        frozen, tensors = self._stepper.state.frozen, self._stepper.parameters.objects or ()
        return {i: x for i, x in enumerate(tensors) if i not in frozen}

    def __iter__(self) -> Iterator[Any]:
        return iter(self._tensors().values())

    def __len__(self) -> int:
        return len(self._tensors())

    def __contains__(self, key: Any) -> bool:
        try:
            return self._stepper.parameters.position_of(key) not in self._stepper.state.frozen
        except KeyError:
            return False


class Optimizer(optimizer.Optimizer, torch.optim.Optimizer):  # type: ignore[misc]
    """`optimcore.Optimizer` as a `torch.optim.Optimizer`, for PyTorch's tensors.

    It is also the mixin for a class of your own, and goes first among the bases:
    `class TorchMine(Optimizer, Mine)`.
    """

    __class__ = vars(object)["__class__"]  # PyTorch's tools may ask what this one is.

    _optimizer_step_pre_hooks = _hooks()
    _optimizer_step_post_hooks = _hooks()
    _optimizer_state_dict_pre_hooks = _hooks()
    _optimizer_state_dict_post_hooks = _hooks()
    _optimizer_load_state_dict_pre_hooks = _hooks()
    _optimizer_load_state_dict_post_hooks = _hooks()

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        earlier = cls.__mro__[: cls.__mro__.index(Optimizer)]
        if any(base.__module__.startswith("optimcore.optimizers.") for base in earlier):
            raise TypeError(
                f"optimcore.compat.torch.Optimizer must be the first base of {cls.__name__}"
            )

    def _make_stepper(self, parameters: Any, *args: Any, **keywords: Any) -> Any:
        if not all(isinstance(x, torch.Tensor) for x in parameters.objects or [None]):
            raise TypeError(
                "optimcore.compat.torch takes only PyTorch's tensors; for other parameters use "
                "the classes of optimcore itself"
            )
        return super()._make_stepper(parameters, *args, **keywords)

    def step(self, *args: Any, **keywords: Any) -> Any:
        """As `optimcore.Optimizer.step`, between PyTorch's step hooks."""
        if (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or profiler._is_profiler_enabled
        ):
            return self._step_with_hooks(*args, **keywords)
        # PyTorch's wrapper takes as long as a small model's whole step.
        return super().step(*args, **keywords)

    @torch.optim.Optimizer.profile_hook_step  # type: ignore[untyped-decorator]
    def _step_with_hooks(self, *args: Any, **keywords: Any) -> Any:
        return super().step(*args, **keywords)

    @property
    def state(self) -> Mapping[Any, dict[str, Any]]:
        """Each parameter's own state, by the parameter. Counts are Python numbers."""
        return StateByTensor(self._stepper, self._lock)

    def _state_to_copy(self) -> FlatState:
        # accelerate saves and loads a new optimizer, which must not give frozen parameters state.
        return self._state_to_show()

    @synchronized
    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the state, which the class of this name in `torch.optim` can load.

        What PyTorch has no place for, such as the options' state, is under the key `"optimcore"`.
        """
        for hook in self._optimizer_state_dict_pre_hooks.values():
            hook(self)
        saved = layout.to_torch(self, super().state_dict())
        return self._passed_through(self._optimizer_state_dict_post_hooks, saved)

    @synchronized
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take over a `state_dict` of this class, of PyTorch's, or of the plain one.

        Parameters are matched by position, or by name if both sides have the same names. If
        anything does not fit, nothing is loaded.
        """
        saved: Any = dict(state_dict) if isinstance(state_dict, Mapping) else state_dict
        saved = self._passed_through(self._optimizer_load_state_dict_pre_hooks, saved)
        is_plain = isinstance(saved, Mapping) and "rule" in saved
        super().load_state_dict(saved if is_plain else layout.from_torch(self, saved))
        if not is_plain:
            layout.restore_labels(self, saved)
        for hook in self._optimizer_load_state_dict_post_hooks.values():
            hook(self)

    def _passed_through(self, hooks: Mapping[int, Any], saved: dict[str, Any]) -> dict[str, Any]:
        for hook in hooks.values():
            if (replacement := hook(self, saved)) is not None:
                saved = replacement
        return saved

    def __getstate__(self) -> dict[str, Any]:
        # PyTorch's copies have no hooks. A scheduler's wrapper of `step` would step the original.
        return {
            name: value
            for name, value in super().__getstate__().items()
            if name != "step" and not (name.startswith("_optimizer_") and name.endswith("_hooks"))
        }
