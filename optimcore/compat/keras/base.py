"""`OptimizerV2`: apply gradients, by a fused rule or by a subclass's own method."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from optimcore.arrays.namespace import Array
from optimcore.arrays.wording import brief
from optimcore.compat.keras import gradients
from optimcore.compat.keras.configuration import Configurable
from optimcore.compat.keras.gradients import Pairs
from optimcore.compat.keras.hooks import WithHooks
from optimcore.compat.keras.own_state import SubclassState
from optimcore.optimizers import record, upgrade
from optimcore.optimizers.info import StepInfo
from optimcore.optimizers.keywords import CommonKeywords, Unpack
from optimcore.optimizers.locking import synchronized
from optimcore.optimizers.optimizer import Optimizer
from optimcore.optimizers.options import Options
from optimcore.optimizers.param_groups import ParamGroup
from optimcore.params import sparse_formats

_INTERNALS = {"_aggregator", "_first_hyperparameters", "_first_iterations", "_first_options"}
_INTERNALS |= {"_indexed", "_name", "_own", "_positions", "_ranks", "_variables", "_with_slots"}
_INTERNALS |= {"_has_lazy_keyword"}
"""The attributes that a pickle leaves out. Those of a subclass go in as they are."""


class _BaseKeywords(CommonKeywords, total=False):
    clipnorm: Any
    clipvalue: float | None
    global_clipnorm: float | None
    decay: Any
    lr: Any


class KerasKeywords(_BaseKeywords, total=False):
    """What a subclass passes on to `OptimizerV2`."""

    gradient_aggregator: Callable[[Pairs], Pairs] | None
    gradient_transformers: list[Callable[[Pairs], Pairs]] | None


class OptimizerV2(WithHooks):
    """The base of Keras's legacy optimizers. A variable is a parameter object or a plain array.

    A subclass may define Keras's hooks, such as `_create_slots`, `_prepare_local` and
    `_resource_apply_dense`. A step with a hook, or with a variable's `constraint`, runs eagerly.

    Args:
        name: Kept for `get_config`.
        gradient_aggregator: A function from pairs `(gradient, variable)` to such pairs, which
            takes the place of the sum over the ranks.
        gradient_transformers: A list of such functions, which are called after the clipping.
        **kwargs: `clipvalue` limits each element, and then `clipnorm` each gradient's norm or
            `global_clipnorm` that of all. `decay` divides the rate by `1 + decay * iterations`.
            `lr` stands for `learning_rate`. With `comm`, `apply_gradients` sums over its ranks.
            The other options, but for `shard`, are those of `optimcore.Optimizer`.
    """

    def __init__(
        self,
        name: str,
        gradient_aggregator: Callable[[Pairs], Pairs] | None = None,
        gradient_transformers: list[Callable[[Pairs], Pairs]] | None = None,
        **kwargs: Unpack[_BaseKeywords],
    ) -> None:
        transformers = [] if gradient_transformers is None else gradient_transformers
        if not isinstance(transformers, list | tuple) or not all(map(callable, transformers)):
            raise TypeError(f"gradient_transformers must list functions, not {brief(transformers)}")
        if gradient_aggregator is not None and not callable(gradient_aggregator):
            raise TypeError(
                f"gradient_aggregator must be a function, not {brief(gradient_aggregator)}"
            )
        if kwargs.get("shard"):
            raise ValueError("a Keras optimizer's slots are whole; to shard, use optimcore.Adam")
        self._aggregate_over(kwargs.pop("comm", None), [])
        super().__init__(name, gradient_aggregator=gradient_aggregator, **kwargs)
        self.gradient_transformers = transformers
        self._check_options(self._options())

    def _set_options(self, options: Options, assigned: str) -> None:
        self._check_options(options)
        super()._set_options(options, assigned)

    def _aggregate_over(self, comm: Any, shared: list[Any]) -> None:
        self._aggregator = None
        if comm is not None:
            from optimcore.compat.keras.aggregation import Aggregator  # It starts MPI.

            self._aggregator = Aggregator(comm, shared)
            self._ranks = self._aggregator.ranks

    def _with_record(self, attributes: dict[str, Any]) -> dict[str, Any]:
        """Add a second record, of what exists before there are variables too."""
        if self._variables:
            attributes = super()._with_record(attributes)
            schedulers = [None if x is self._own else x for x in self._schedulers]
            attributes["_optimizer_record"]["schedulers"] = schedulers
        saved = {
            "version": record.VERSION,
            "name": self._name,
            "variables": self._variables,
            "first_iterations": self._first_iterations,
            "with_slots": self._with_slots,
            "options": self._chosen_options(),
            "hyperparameters": record.of_hyperparameters(self._hyperparameters),
            "subclass": vars(self._own),
            "comm": self._aggregator and self._aggregator.ranks.comm,
            "shared": self._aggregator and self._aggregator.shared,
        }
        own = {name: value for name, value in attributes.items() if name not in _INTERNALS}
        return own | {"_keras_record": saved}

    def _read_record(self) -> None:
        if "_hyperparameters" in vars(self):
            self.__dict__ = upgrade.keras_attributes(self, vars(self), ParamGroup)
        if (saved := vars(self).pop("_keras_record", None)) is None:
            return
        record.check_version(saved)
        self._name, self._variables = saved["name"], saved["variables"]
        self._first_iterations, self._with_slots = saved["first_iterations"], saved["with_slots"]
        self._positions = {id(variable): i for i, variable in enumerate(self._variables)}
        self._indexed, self._own = None, SubclassState()
        vars(self._own).update(saved["subclass"])
        self._first_options = Options(**saved["options"])
        rule = self._describe(self._class_rule())
        self._first_hyperparameters = record.restore_hyperparameters(rule, saved["hyperparameters"])
        self._aggregate_over(saved["comm"], saved["shared"])
        self._has_lazy_keyword = "lazy" in saved["options"]
        if self._variables:
            built = self._optimizer_record
            built["schedulers"] = [self._own if x is None else x for x in built["schedulers"]]
            super()._read_record()

    @synchronized
    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, Any]],
        name: str | None = None,
        experimental_aggregate_gradients: bool = True,
    ) -> int:
        """Take one step, and return `iterations`.

        Args:
            grads_and_vars: Pairs of a gradient and its variable. A gradient may be `Rows`. One of
                `None` is dropped with a warning; all of them `None` is an error.
            name: Names an operation in TensorFlow, and means nothing here.
            experimental_aggregate_gradients: Whether to sum over the ranks of `comm`, before any
                clipping. Without `comm` there is nothing to sum.
        """
        if self._own_hooks():
            self._apply_with_hooks(grads_and_vars, experimental_aggregate_gradients)
            return self.steps
        if self._aggregator and experimental_aggregate_gradients:
            grads_and_vars = self._aggregator.summed(self, grads_and_vars)
        given, variables = gradients.paired(grads_and_vars)
        if not self._is_usual(given, variables):
            self._refuse_while_busy("apply_gradients")
            if self._sparse_hooks(given) or any(map(gradients.is_constrained, variables)):
                pairs = zip(given, variables, strict=True)
                self._apply_with_hooks(pairs, False, is_summed=experimental_aggregate_gradients)
                return self.steps
            by_id = gradients.present(given, variables)
            self._check_rule(given)
            self._build_for(variables, by_id)
            given = list(map(by_id.get, self._positions))
            self._follow_default_lazy(given)
        Optimizer.step(self, given)
        return self.steps

    def _is_usual(self, grads: list[Array], variables: list[Any]) -> bool:
        """Whether these are all variables, in order, with slots, dense gradients, no constraint."""
        known = self._variables
        if self._busy or not len(variables) == len(known) == len(self._with_slots):
            return False
        for i, variable in enumerate(variables):
            if variable is not known[i] or (grad := grads[i]) is None:
                return False
            if type(grad) is not np.ndarray and sparse_formats.is_sparse(grad):
                return False
            if getattr(variable, "constraint", None) is not None:
                return False
        return type(self)._rule is not Configurable._rule

    def _transform_loss(self, loss: Any) -> Any:
        """Change the loss that `minimize` differentiates."""
        return loss

    def _get_gradients(self, tape: None, loss: Any, var_list: Any, grad_loss: None = None) -> Pairs:
        """Call `loss.backward()`, and pair each `.grad` with its variable."""
        return gradients.differentiate(loss, var_list)

    def _compute_gradients(
        self, loss: Any, var_list: Any, grad_loss: None = None, tape: None = None
    ) -> Pairs:
        """Return the pairs that `minimize` applies."""
        if grad_loss is not None or tape is not None:
            raise TypeError(
                "there is no tape, so tape and grad_loss must be None; weight the loss itself, or "
                "call apply_gradients(zip(grads, variables))"
            )
        loss, variables = gradients.evaluated(loss, var_list)
        return self._get_gradients(tape, self._transform_loss(loss), variables, grad_loss)

    def minimize(
        self,
        loss: Any,
        var_list: Any,
        grad_loss: None = None,
        name: str | None = None,
        tape: None = None,
    ) -> int:
        """Call `loss` if it is callable, then its `backward()`, and apply each `.grad`.

        `var_list` may be a function, for variables that the first forward pass makes.
        """
        pairs = self._compute_gradients(loss, var_list=var_list, grad_loss=grad_loss, tape=tape)
        return self.apply_gradients(pairs, name=name)

    def get_gradients(self, loss: Any, params: Any) -> list[Array]:
        """Return the unclipped gradients of `loss`, which must reach all of `params`."""
        pairs = gradients.differentiate(*gradients.evaluated(loss, params))
        for position, (grad, variable) in enumerate(pairs):
            if grad is None:
                raise ValueError(
                    f"variable {gradients.label(variable, position)!r} has None for its gradient; "
                    "leave it out, or call minimize, which passes over it"
                )
        return [grad for grad, _ in pairs]

    def get_updates(self, loss: Any, params: Any) -> list[int]:
        """Apply `get_gradients` at once, as there is no graph, and return `[iterations]`."""
        variables = gradients.listed(params)
        grads = self.get_gradients(loss, variables)
        return [self.apply_gradients(zip(grads, variables, strict=True))]

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Step all variables seen so far, as `optimcore.Optimizer` does."""
        offered = functools.partial(gradients.offered, [args, kwargs], self._variables)
        if self._why_eager(grads=offered()) or type(self)._rule is Configurable._rule:
            raise TypeError("step() would pass over hooks and constraints; call apply_gradients")
        if self._aggregator:
            raise TypeError("step() would not sum over the ranks; call apply_gradients")
        self._follow_default_lazy(offered())
        return super().step(*args, **kwargs)

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Refuse, since Keras has no groups."""
        raise TypeError("a Keras optimizer has no groups; pass new variables to apply_gradients")

    def explain(self, source: bool = False) -> str:
        """Say how a step runs, as `optimcore.Optimizer` does."""
        if reason := self._why_eager():
            return f"{type(self).__name__}: eager, because {reason}"
        return super().explain(source)

    def step_info(self) -> StepInfo:
        """Return what `explain` says as a named tuple."""
        if reason := self._why_eager():
            size = sum(weight.nbytes for weight in self.weights[1:])
            return StepInfo(False, reason, 0, 0.0, {}, 0, 0, self.iterations, size)
        return super().step_info()

    def __repr__(self) -> str:
        kind, variables = type(self).__name__, len(self._variables)
        return f"{kind}(name={self._name!r}, {variables} variables, iterations={self.iterations})"
