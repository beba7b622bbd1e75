from tests.rules.case import Call, Function, Refusal
from tests.rules.problem import FALLING_RATE, matrices

UNUSUAL = {"b1": 0.7, "b2": 0.8, "eps": 1e-2, "eps_root": 1e-3}
DECAY = {"weight_decay": 0.2, "mask": matrices}
RISING = Call("linear_schedule", 0.5, 0.95, 8)


def half_and_rising(count):
    return 0.5 + count / 8


CASES = [
    Function(Call("contrib.scale_by_acprop")),
    Function(Call("contrib.acprop", learning_rate=0.01)),
    Function(Call("contrib.acprop", learning_rate=FALLING_RATE, **UNUSUAL, **DECAY)),
    Function(Call("contrib.scale_by_ademamix")),
    Function(Call("contrib.ademamix", learning_rate=0.1)),
    Function(
        Call("contrib.ademamix", learning_rate=0.1, b3=RISING, alpha=RISING, **UNUSUAL, **DECAY)
    ),
    Function(Call("contrib.scale_by_simplified_ademamix"), complex=False),
    Function(Call("contrib.simplified_ademamix", learning_rate=0.01), complex=False),
    Function(
        Call("contrib.simplified_ademamix", learning_rate=0.1, alpha=RISING, **UNUSUAL, **DECAY),
        complex=False,
    ),
    Function(Call("contrib.scale_by_adopt", b2=0.8, use_clipping=False)),
    Function(Call("contrib.adopt", learning_rate=0.1), complex=False),
    Function(
        Call(
            "contrib.adopt",
            learning_rate=0.1,
            b1=0.7,
            b2=0.8,
            eps=0.5,
            nesterov=True,
            clip_value_fn=half_and_rising,
        ),
        complex=False,
    ),
    Function(Call("contrib.scale_by_madgrad", learning_rate=FALLING_RATE), complex=False),
    Function(Call("contrib.madgrad", learning_rate=0.1), complex=False),
    Function(
        Call("contrib.madgrad", learning_rate=0.1, momentum=0.5, weight_decay=0.2, eps=1e-2),
        complex=False,
    ),
    # The gradient stands in for the diagonal here; test_contrib.py has Hutchinson's estimator.
    Function(
        Call("contrib.sophia", learning_rate=0.1, hessian_diagonal_fn=Call("identity")),
        complex=False,
    ),
    Function(
        Call(
            "contrib.sophia",
            learning_rate=FALLING_RATE,
            b1=0.7,
            b2=0.8,
            eps=0.1,
            weight_decay=0.2,
            weight_decay_mask=matrices,
            gamma=5.0,
            clip_threshold=2.0,
            update_interval=3,
            hessian_diagonal_fn=Call("scale", 2.0),
        ),
        complex=False,
    ),
    Refusal(Call("contrib.ademamix", 0.1, b3=1.5), r"b3 must be a number in \[0, 1\]"),
    Refusal(Call("contrib.adopt", 0.1, clip_value_fn=1.0), "clip_value_fn must be a function"),
    Refusal(Call("contrib.madgrad", 0.1, momentum=1.0), r"momentum must be a number in \[0, 1\)"),
    Refusal(Call("contrib.sophia", 0.1, update_interval=0), "update_interval must be a whole"),
    Refusal(Call("contrib.dpsgd", 0.1, 1.0, 1.0, key=1, seed=2), "either key or seed"),
    Refusal(Call("contrib.dpsgd", 0.1, 1.0, -1.0, key=1), "noise_multiplier must be"),
]

TESTED_ELSEWHERE = {
    f"contrib.{name}": "test_contrib.py"
    for name in ("differentially_private_aggregate", "dpsgd", "hutchinson_estimator_diag_hessian")
}
