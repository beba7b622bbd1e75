from functools import partial

from optimcore import tree
from tests.rules.case import Call, Function, Refusal
from tests.rules.problem import FALLING_RATE, MASK, matrices

ADAM = Call("adam", 0.1)
MOMENTUM = Call("sgd", FALLING_RATE, 0.5)
CLIP = Call("clip_by_global_norm", 2.0)
LABELS = {"weight": "fast", "bias": "slow", "gain": "slow"}


class Named(Call):
    """A public function itself, with some keywords bound."""

    def make(self, library):
        return partial(self.function(library), **self.keywords(library))


class Injected(Call):
    """A call of the twin that `inject_hyperparams` makes of a function."""

    def function(self, library):
        return library.inject_hyperparams(super().function(library))

    def __str__(self):
        return f"injected_{super().__str__()}"


def by_rank(params):
    return tree.map(int, matrices(params))


def not_every_third(step):
    return step % 3 != 1


def when_asked(step, *, asked, **unused):
    return asked


def asked_twice_in_three(params, grads, step):
    return {"asked": step % 3 != 0}


def growing(windows):
    return windows + 1


def multi_steps(*args, **kwargs):
    # optax drops the imaginary part of what it accumulates.
    return Function(Call("chain", Call("MultiSteps", *args, **kwargs)), complex=False)


def older_name(optax):
    return optax.conditionally_transform(ADAM.make(optax), not_every_third)


TESTED_ELSEWHERE = dict.fromkeys(
    ["lookahead", "measure_with_ema", "inject_hyperparams"], "test_wrappers.py"
)

CASES = [
    Function(Call("partition", {"fast": ADAM, "slow": CLIP, "unused": MOMENTUM}, LABELS)),
    Function(Call("partition", {0: MOMENTUM, 1: CLIP}, by_rank)),
    Function(Call("freeze", mask=MASK)),
    Function(Call("selective_transform", ADAM, freeze_mask=MASK)),
    Function(Call("named_chain", ("limit", CLIP), ("descend", MOMENTUM))),
    Function(Call("flatten", Call("lamb", 0.1))),
    Function(Call("conditionally_transform", ADAM, not_every_third)),
    Function(Call("conditionally_mask", MOMENTUM, not_every_third)),
    Function(Call("conditionally_mask", ADAM, when_asked, True), extra=asked_twice_in_three),
    Function(Call("maybe_update", ADAM, not_every_third), peer=older_name),
    Function(Call("apply_if_finite", ADAM, 2)),
    # optax keeps a window's sum until the next step, so the states only agree within a window.
    Function(Call("apply_every", k=5)),
    Function(Call("apply_every"), peer=Call("identity")),
    multi_steps(ADAM, 5),
    multi_steps(MOMENTUM, growing, False, accumulator_dtype=None),
    multi_steps(ADAM, 2, True, Named("skip_large_updates", max_squared_norm=250.0), None),
    multi_steps(MOMENTUM, 1, True, Named("skip_not_finite"), None),
    Function(Call("chain", Injected("adamw", FALLING_RATE, weight_decay=0.1))),
    Function(Call("chain", Injected("sgd", 0.1, Call("linear_schedule", 0.0, 0.9, 5)))),
    Refusal(Call("partition", [ADAM], LABELS), "transforms must map labels"),
    Refusal(Call("partition", {"fast": 0.1}, LABELS), r"transforms\['fast'\] must be a transf"),
    Refusal(Call("named_chain", ("a", CLIP), ("a", ADAM)), "'a' comes twice"),
    Refusal(Call("named_chain", CLIP), r"must be a pair \(name, transformation\)"),
    Refusal(Call("flatten", Named("adam")), "call it to get one"),
    Refusal(Call("conditionally_mask", ADAM, True), "must be a function of the step"),
    Refusal(Call("apply_if_finite", ADAM, -1), "max_consecutive_errors must be a whole number"),
    Refusal(Call("apply_every", 0), "k must be a whole number, 1 or more"),
    Refusal(Call("lookahead", ADAM, 0, 0.5), "sync_period must be a whole number, 1 or more"),
    Refusal(Call("inject_hyperparams", ADAM), "inner_factory must be a function"),
    Refusal(Call("inject_hyperparams", Named("adam"), "beta"), r"static_args .* not \['beta'\]"),
]
