"""`Optimizer`: any rule, applied in place."""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from optimcore.arrays import validation
from optimcore.arrays.interrupts import uninterrupted
from optimcore.arrays.memory import collector_paused
from optimcore.arrays.wording import brief
from optimcore.optimizers import attributes, averaging, closures, info, norm_table
from optimcore.optimizers.attributes import Option
from optimcore.optimizers.hyperparameters import Hyperparameters
from optimcore.optimizers.keywords import OptionKeywords, Unpack
from optimcore.optimizers.locking import new_lock, synchronized
from optimcore.optimizers.options import NAMES, Options
from optimcore.optimizers.param_groups import ParamGroup, ParamGroups, assign_to_all
from optimcore.optimizers.picklable import Picklable
from optimcore.optimizers.read_only import STATE_ADVICE, Loan
from optimcore.optimizers.rule import Rule
from optimcore.optimizers.spelling import unknown_argument
from optimcore.optimizers.state import reset, snapshot
from optimcore.optimizers.state.flat import PENDING, SKIPPED, SKIPS_IN_A_ROW, FlatState
from optimcore.optimizers.step import weights
from optimcore.optimizers.step.stepper import NO_GRADIENT, Stepper
from optimcore.params import buffers, checks, clearing
from optimcore.params.forms import split_groups
from optimcore.params.nesting import check_nesting
from optimcore.params.parameters import Parameters
from optimcore.transforms.base import GradientTransformation
from optimcore.tree import Tree

if TYPE_CHECKING:
    from optimcore.distributed.ranks import Ranks

_SKIPS_TO_WARN = 20
"""More than a dynamic loss scale needs to fall from its first value to 1."""

_STATE_LOANS = 8
"""How many readings of `state` are kept until the next step, to see whether they were edited."""

_PYTORCH_PARTS = {"state", "param_groups"}

_STEP = "by a signal handler or a line search's closure, while a step is under way"


def _has_no_gradient(values: list[Any]) -> bool:
    return all(gradient is None for gradient in values[len(values) // 2 :])


class Optimizer(Picklable):
    """Update parameters in place by any rule, as fused kernels where the arrays allow it.

    Args:
        params: A tree of plain arrays or of objects with `.data` and `.grad`; any other iterable of
            them; `(name, parameter)` pairs; a model; or a list of groups, each a dict with
            `"params"` and its own hyperparameters.
        rule: A transformation, or a function that returns one when called with `hyperparams`.
        hyperparams: The function's arguments. The learning rate, and any argument whose default is
            a number, may be a schedule: a function of `steps`.
        **options: These apply in the order given. `loss_scale`, a number or `"dynamic"`, is divided
            out of the gradients. `update_every=k` applies the mean of `k` calls' gradients.
            With `check_finite`, the default, a NaN or an infinity in them or in `value` raises
            `ValueError`, and nothing changes; `skip_nonfinite` or a `loss_scale` skips the update
            instead, and `check_finite=False` applies it. `clip_value` limits each element, and
            `clip_norm` the norm over all groups. After the rule, `average_decay` keeps a moving
            average of the parameters. `comm`, an mpi4py communicator, starts all ranks from rank
            0's parameters and averages their gradients, and `shard=True` then splits the state
            among them. `fused` is `None` to fuse what can be fused, `True` to raise rather than
            run eagerly, and `False` to run eagerly. `buffers` is a tree of arrays that are not
            trained, such as batch-norm statistics, which `save` keeps and `load` restores in
            place; for a model with `state_dict()`, the default is its other entries.
            With `lazy`, rows that a sparse gradient does not list stay as they are, and so does
            their state; a group or an override may set it too.
            `state_dtype`, `"bfloat16"` or `"int8"`, stores the moments that the rule made with
            `moments_like` in 16 or 8 bits, and computes with them in float32. Those of complex
            parameters, or of fewer than 4,096 elements, stay as they are. A group or an override
            may set it too, or turn it off with `None`; but if the rule has an argument of that
            name, the key is the rule's. `"int8"` cannot go with `lazy`. With
            `stochastic_rounding`, 16-bit parameters round up or down at random, with no bias, and
            keep no float32 residual. `record_norms` fills `norms` at each update.
            `overrides` maps a glob over names, or a function of `(name, array)`, to hyperparameters
            for the parameters that it matches, or to an `lr_scale` that multiplies their rate; the
            later wins. All but `comm`, `shard`, `buffers` and `overrides` can be assigned later,
            at the cost of a new trace.
    """

    __class__ = attributes.hidden_from_pytorch(
        "is not a torch.optim.Optimizer, so accelerate would not accumulate, unscale or save it, "
        "and PyTorch's schedulers refuse it; use its twin in optimcore.compat.torch, such as "
        "optimcore.compat.torch.AdamW"
    )
    _ranks: "Ranks | None" = None
    _busy: str | None = None
    """While the weights or the state may not be changed, where the caller is."""
    _loans: Mapping[Any, Loan] = {}
    """The containers handed out since the last step, which must come to it unedited."""

    @collector_paused
    def __init__(
        self,
        params: Any,
        rule: GradientTransformation | Callable[..., GradientTransformation],
        hyperparams: Mapping[str, Any] | None = None,
        **options: Unpack[OptionKeywords],
    ) -> None:
        self._connect(options.get("comm"))
        with self._broadcast_errors():
            params = list(params) if isinstance(params, Iterator) else params
            self._buffers = buffers.find(params, options.pop("buffers", None))
            described, by_name = self._describe(rule), options.pop("overrides", None)
            checked_options = self._checked_options(described, options)
            if not isinstance(hyperparams, Mapping | None):
                raise TypeError(
                    f"hyperparams must be a dict of arguments, not {brief(hyperparams)}"
                )
            trees, overrides = split_groups(params, described.arguments)
            hyperparameters = Hyperparameters(described, hyperparams or {})
            for group in overrides or [{}]:
                hyperparameters.add_group(group, 0)
            parameters = Parameters(trees, grouped=overrides is not None)
            hyperparameters.set_overrides(by_name)
            hyperparameters.match(parameters)
        self._stepper = self._make_stepper(parameters, hyperparameters, checked_options)
        self._scheduler_references = []

    def _connect(self, comm: Any) -> None:
        if comm is not None:
            from optimcore.distributed.ranks import Ranks  # It starts MPI.

            self._ranks = Ranks(comm)

    def _make_stepper(
        self,
        parameters: Parameters,
        hyperparameters: Hyperparameters,
        options: Options,
        state: FlatState | None = None,
    ) -> Stepper:
        if self._ranks is None or options.comm is None:
            return Stepper(parameters, hyperparameters, options, state)
        from optimcore.distributed import replicated, sharded

        kind = sharded.ShardedStepper if options.shard else replicated.ReplicatedStepper
        return kind(self._ranks, parameters, hyperparameters, options, state)

    @functools.cached_property
    def _lock(self) -> Any:
        """Made on first use, which serves copies too. `setdefault` settles a race to make it."""
        return vars(self).setdefault("_lock", new_lock())

    def _attach(self, scheduler: Any) -> None:
        """Have checkpoints include the state of `scheduler`."""
        self._scheduler_references = list(map(weakref.ref, [*self._schedulers, scheduler]))

    def _checked_options(self, rule: Rule, options: Mapping[str, Any]) -> Options:
        for name in options:
            # Some of optax's rules have a `state_dtype` too, and their moments can still be coded.
            if (name in rule.arguments and name != "state_dtype") or name == "lr":
                raise TypeError(f"{name!r} belongs to the rule; pass it in the dict hyperparams")
            if name not in NAMES:
                raise unknown_argument(type(self).__name__, name, [*rule.arguments, *NAMES])
        return Options(**options)

    @contextlib.contextmanager
    def _broadcast_errors(self) -> Iterator[None]:
        """Raise an error of the block on every rank, so that none waits for a collective call."""
        try:
            yield
        except Exception as error:
            if self._ranks:
                self._ranks.agree({}, error)
            raise

    def _describe(self, rule: Any) -> Rule:
        return Rule(rule)

    def step(
        self,
        grads: Tree = None,
        *,
        closure: Callable[..., Any] | None = None,
        value: Any = None,
        extra: Mapping[str, Any] | None = None,
        weight: Any = None,
    ) -> Any:
        """Apply one update. After an error, nothing has changed.

        Args:
            grads: A tree like `params`, with one entry a group if there are groups. Without it,
                each parameter's `.grad` is read. A gradient of `None` leaves its parameter, and
                that parameter's own state, as they are. One for some rows is a `Rows`. A function
                here is taken as `closure`.
            closure: For parameter objects, `closure()` fills `.grad` and returns the loss. For
                plain arrays, `closure(params)` returns the loss and the gradients.
            value: The loss, for rules that take it. The default is the closure's.
            extra: More keywords for the rule's `update`.
            weight: What these gradients count for in the mean of `update_every` and of `comm`,
                such as their number of tokens. The default is 1. At 0 they and `value` are ignored.

        Returns:
            The closure's loss, or `None`.
        """
        with self._lock:
            stepper, loss, keywords, is_free = self._stepper, None, None, not self._busy
            own = self.__dict__  # `__setattr__` would slow the fast path.
            try:
                try:
                    if not is_free:
                        self._refuse_while_busy("step")
                    # The gradients of a model that is a dataclass can be called, as it can.
                    if closure is not None or (
                        callable(grads) and type(grads) is not type(stepper.parameters.sources[0])
                    ):
                        if closure is not None and grads is not None:
                            raise TypeError(
                                "step() takes gradients or a closure that computes them, not both"
                            )
                        closure = closure or grads
                        loss, grads = closures.evaluate(closure, stepper.parameters)
                        value = loss if value is None else value
                    own["_busy"] = _STEP
                    if "_loans" in own:
                        self._check_loans()
                    if value is not None or extra is not None or stepper.needs_keywords:
                        keywords = self._keywords(value, extra, closure)
                    values = stepper.parameters.read(grads)
                    if weight is not None:
                        weight = weights.checked(weight, stepper.options)
                        values, keywords = weights.attach(weight, values, keywords, stepper.options)
                    if stepper.hyperparameters.schedules:
                        stepper.hyperparameters.follow_schedules(stepper.steps)
                except Exception as error:
                    stepper.fail(error)
                    return loss
                if (
                    values[-1] is None
                    and _has_no_gradient(values)
                    and stepper.options.comm is None
                    and weight != 0
                ):
                    warnings.warn(NO_GRADIENT, RuntimeWarning, stacklevel=2)
                elif stepper.parameters.scalars or stepper.options.skips:
                    self._step_and_write_back(values, keywords, is_batch=True)
                else:
                    stepper.step(values, keywords)
                return loss
            finally:
                if is_free:
                    own["_busy"] = None

    def _step_and_write_back(self, values: list[Any], keywords: Any, is_batch: bool) -> None:
        """Step, write parameters that are Python numbers back, and warn of a run of skips."""
        stepper = self._stepper
        scalars = stepper.parameters.scalars
        with uninterrupted() if scalars else contextlib.nullcontext():
            stepper.step(values, keywords, is_batch)
            for vector in scalars:
                vector.store()
        if (
            self.skipped
            and (skips := int(stepper.state.numbers[SKIPS_IN_A_ROW])) % _SKIPS_TO_WARN == 0
        ):
            message = (
                f"{skips} updates in a row were skipped, because their gradients were not finite"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=3)

    @synchronized
    def flush(self, *, value: Any = None, extra: Mapping[str, Any] | None = None) -> None:
        """Apply the mean of the micro-batches that `update_every` still holds, if there are any.

        Args:
            value: As for `step`.
            extra: As for `step`.
        """
        stepper = self._stepper
        with self._broadcast_errors():
            self._refuse_while_busy("flush")
            self._check_loans()
            keywords, data = None, stepper.parameters.data()
            if pending := stepper.state.numbers[PENDING]:
                keywords = self._keywords(value, extra, None)
                self._hyperparameters.follow_schedules(stepper.steps)
        if pending or stepper.options.comm is not None:  # Another rank may hold some.
            try:
                self._busy = _STEP
                self._step_and_write_back(data + [None] * len(data), keywords, is_batch=False)
            finally:
                self._busy = None

    @synchronized
    def reset(self, params: Any = None) -> None:
        """Give parameters their first state again. The weights, `steps` and the loss scale stay.

        Their averages start from the weights, and their micro-batches are dropped. State that the
        rule shares within a group, such as a count, is reset only with the whole group.

        Args:
            params: A name, a glob over names, a parameter, or a collection of those. The default
                is all. With `comm`, every rank must pass the same.
        """
        self._refuse_while_busy("reset")
        stepper = self._stepper
        positions = None if params is None else reset.selected(stepper.parameters, params)
        commit = stepper.prepare_reset(positions)
        with uninterrupted():
            commit()

    def averaged(self) -> contextlib.AbstractContextManager[None]:
        """Put the moving average in place of the parameters, for the length of a `with` block."""
        return averaging.Averaged(self, functools.partial(averaging.of_moving_average, self))

    def _training_weights(self) -> contextlib.AbstractContextManager[None]:
        """Have the parameters hold the weights that the next step starts from, for a block."""
        return contextlib.nullcontext()

    def _refuse_while_busy(self, action: str) -> None:
        """Refuse a change of the state. Other threads have waited for the lock instead."""
        if self._busy:
            raise ValueError(f"{action} cannot be called {self._busy}")

    def _refuse_while_averaged(self, action: str) -> None:
        if self._busy is averaging.BLOCK:
            self._refuse_while_busy(action)

    def _keywords(self, value: Any, extra: Any, closure: Any) -> dict[str, Any] | None:
        if not isinstance(extra, Mapping | None):
            raise TypeError(f"extra must be a dict of keywords for the rule, not {brief(extra)}")
        keywords = dict(extra or {})
        if keywords:
            check_nesting(keywords, "extra")
        if value is not None:
            keywords["value"] = closures.loss_value(value)
        if self._stepper.state.evaluates_loss and "value_and_grad_fn" not in keywords:
            if closure is None or value is None:
                raise TypeError(
                    "this rule evaluates the loss again; call step(closure), with a closure that "
                    "returns the loss"
                )
            keywords["value_and_grad_fn"] = closures.trial_function(
                closure, self._stepper.parameters
            )
        return keywords

    @synchronized
    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Add parameters, as a dict with `"params"` and any hyperparameters of their own.

        The others keep their names and state. From then on `grads` has one entry a group.
        """
        stepper, hyperparameters = self._stepper, self._hyperparameters.copy()
        with self._broadcast_errors():
            trees, overrides = split_groups([param_group], hyperparameters.rule.arguments)
            if overrides is None:
                raise TypeError(
                    f"param_group must be a dict with the key 'params', not {brief(param_group)}"
                )
            hyperparameters.add_group(overrides[0], self.steps)
            old = stepper.parameters
            # The caller may have put other objects in its list since, for another optimizer.
            kept = old.as_given if old.objects else old.sources
            parameters = Parameters([*kept, *trees], grouped=True)
            hyperparameters.match(parameters)
        stepper.reconfigure(hyperparameters, parameters)
        self._buffers = [*(self._buffers or ()), *buffers.find([param_group], None)]

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear each parameter's `.grad`: to `None`, or as its framework needs.

        Args:
            set_to_none: `False` leaves zeros. They go into the gradient's own array, unless that is
                read-only, broadcast, or shares memory with a parameter or another gradient.
        """
        if set_to_none is not True:
            set_to_none = validation.flag("set_to_none", set_to_none or False)
        clearing.clear_gradients(self._stepper.parameters, set_to_none)

    @property
    def lr(self) -> Any:
        """The first group's learning rate for the next step.

        Assign a number or a schedule to set it for all groups, unless their rates differ.
        """
        hyperparameters = self._hyperparameters
        rate = hyperparameters.value(0, hyperparameters.argument_for("lr") or "lr")
        return validation.scheduled_rate(rate, self.steps, each=True) if callable(rate) else rate

    @lr.setter
    def lr(self, value: Any) -> None:
        with self._lock:
            stepper = self._stepper
            hyperparameters = stepper.hyperparameters
            rule = hyperparameters.rule
            if len(hyperparameters.given) == 1 and rule.rate not in rule.seeds:
                hyperparameters.assign_rate(range(1), value, stepper.steps)
            else:
                assign_to_all(stepper, hyperparameters.argument_for("lr") or "lr", value)

    @property
    @synchronized
    def rates(self) -> dict[str, float]:
        """Each parameter's learning rate for the next step, by name, with any `lr_scale` in it."""
        return self._rates()

    def _rates(self) -> dict[str, float]:
        return self._by_parameter(self._hyperparameters.argument_for("lr") or "lr")

    def _by_parameter(self, argument: str) -> dict[str, Any]:
        return self._hyperparameters.by_parameter(argument, self._stepper.parameters, self.steps)

    clip_norm = Option("The limit on the norm of all gradients, or `None`.")
    clip_value = Option("The limit on each element of a gradient, or `None`.")
    update_every = Option("The micro-batches in an update. Assign it while the window is empty.")
    skip_nonfinite = Option("Whether an update with a NaN or an infinity is skipped.")
    check_finite = Option("Whether a NaN or an infinity in the gradients is looked for.")
    average_decay = Option("The decay of the moving average. Assigning `None` drops the average.")
    lazy = Option("Whether rows that a sparse gradient does not list stay as they are.")
    state_dtype = Option("How the moments are stored. Assigning it converts them.")
    stochastic_rounding = Option("Whether 16-bit parameters round at random, with no residual.")
    record_norms = Option("Whether each update records its `norms`.")
    fused = Option("Whether steps must be fused, must not be, or with `None`, may be.")
    comm = Option("The communicator, or `None`. It cannot change.")
    shard = Option("Whether the ranks split the state. It cannot change.")

    defaults = attributes.Defaults()
    norms = norm_table.Reader()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "lr" or name[:1] == "_" or attributes.intercept(self, name, value):
            object.__setattr__(self, name, value)

    def _options(self) -> Options:
        return self._stepper.options

    def _set_options(self, options: Options, assigned: str) -> None:
        attributes.check_timing(self, options, assigned)
        self._stepper.reconfigure(options=options)
        self._stepper.assigned_options.add(assigned)

    def _state_to_show(self) -> FlatState:
        """Return the state that the next step would start from, or the one of a step under way."""
        stepper = self._stepper
        stepper.current_state()
        if stepper.is_starting() and not self._busy:
            # A rule that was pickled as code cannot run, and its state must still be readable.
            with contextlib.suppress(ValueError):
                stepper.start_from(checks.checked_parameters(stepper.parameters))
        return stepper.state

    def _lend(self, key: Any, loan: Loan) -> None:
        vars(self).setdefault("_loans", {})[key] = loan

    def _check_loans(self) -> None:
        for loan in vars(self).pop("_loans", {}).values():
            loan.check()

    @property
    def param_groups(self) -> list[ParamGroup]:
        """A dict for each group. An assignment to it is checked, and holds from the next step."""
        groups = vars(self).setdefault("_groups", [])
        groups += (
            ParamGroup(self, i) for i in range(len(groups), len(self._hyperparameters.given))
        )
        return ParamGroups(groups)

    @property
    def steps(self) -> int:
        """The number of updates applied so far."""
        return self._stepper.steps

    @property
    def grad_norm(self) -> float | None:
        """The norm of the last step's gradients before `clip_norm`, if it was computed."""
        return self._stepper.state.grad_norm()

    @property
    def skipped(self) -> bool:
        """Whether the last call skipped its update, because a gradient was not finite."""
        return bool(self._stepper.state.numbers[SKIPPED])

    @property
    def loss_scale(self) -> float:
        """What to multiply the loss by before the next backward pass; 1.0 without the option.

        Assign what the option takes, while the window is empty. A number fixes the scale.
        """
        return self._stepper.loss_scale

    @loss_scale.setter
    def loss_scale(self, value: Any) -> None:
        attributes.assign_option(self, "loss_scale", value)

    @property
    @synchronized
    def state(self) -> Any:
        """The rule's state, or a list of them if there are groups. Its arrays are the live ones.

        Moments that `state_dtype` has coded are the exception: they come as float32 copies, which
        cannot be written to. An edit of its dicts or lists raises at the next step.
        """
        shown, dynamic_args = self._state_to_show(), self._hyperparameters.dynamic_args
        states = self._stepper.first_values.of_rule(shown, dynamic_args)
        state = states if self._stepper.parameters.grouped else states[0]
        readings = [key for key in self._loans if isinstance(key, Loan)]
        if len(readings) >= _STATE_LOANS:
            vars(self)["_loans"].pop(readings[0]).check()
        loan = Loan(state, f"a dict or list of state was edited, to no effect; {STATE_ADVICE}")
        self._lend(loan, loan)
        return state

    @synchronized
    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the state and the hyperparameters, without the parameters.

        With `shard`, it holds this rank's part alone. Once the run has started, a parameter that
        has had no gradient may have an empty entry.
        """
        return snapshot.state_dict(self._stepper, self._state_to_copy())

    def _state_to_copy(self) -> FlatState:
        stepper, state = self._stepper, self._state_to_show()
        if state.frozen and not (self.steps or state.numbers[PENDING]):
            # Editing a new optimizer's entries is the way to bring state from elsewhere.
            state = stepper.state_for(checks.checked_parameters(stepper.parameters), without=())
        return state

    @synchronized
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take over a copy of what `state_dict` returned, matching parameters by name.

        Schedules and options stay as they are, unless the saved run had assigned over them. If
        anything does not fit, nothing is loaded.
        """
        self._refuse_while_busy("load_state_dict")
        if isinstance(state_dict, Mapping) and set(state_dict) - {"optimcore"} == _PYTORCH_PARTS:
            raise ValueError(
                "expected a dict from state_dict(), and this one has PyTorch's layout; load it "
                "into the class of the same name in optimcore.compat.torch"
            )
        commit = snapshot.prepare_load(self._stepper, state_dict)
        with uninterrupted():
            commit()

    @synchronized
    def explain(self, source: bool = False) -> str:
        """Say how a step runs: its back end, passes and traffic, or why it is eager.

        Args:
            source: Also show the generated kernels.
        """
        return info.explain(self._stepper, source)

    @synchronized
    def step_info(self) -> info.StepInfo:
        """Return what `explain` says as a named tuple, with counts of traces and slow steps."""
        return info.step_info(self._stepper)

    def __repr__(self) -> str:
        return info.summary(type(self).__name__, self._stepper)
