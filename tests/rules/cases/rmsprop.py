from tests.rules.case import Call, Class, Function, Refusal
from tests.rules.problem import FALLING_RATE

UNUSUAL = {"decay": 0.7, "eps": 1e-2, "initial_scale": 0.5}
UNUSUAL_CLASS = {"lr": 0.05, "alpha": 0.7, "eps": 1e-2, "weight_decay": 0.1}

CASES = [
    Function(Call("scale_by_rms")),
    Function(Call("scale_by_rms", **UNUSUAL, eps_in_sqrt=False, bias_correction=True)),
    Function(Call("scale_by_stddev")),
    Function(Call("scale_by_stddev", **UNUSUAL, eps_in_sqrt=False, bias_correction=True)),
    Function(Call("rmsprop", learning_rate=0.1)),
    Function(
        Call(
            "rmsprop",
            learning_rate=FALLING_RATE,
            **UNUSUAL,
            centered=True,
            momentum=0.8,
            nesterov=True,
        )
    ),
    Class(Call("RMSprop")),
    Class(Call("RMSprop", **UNUSUAL_CLASS, momentum=0.8, maximize=True)),
    Class(Call("RMSprop", **UNUSUAL_CLASS, momentum=0.8, centered=True)),
    Refusal(Call("RMSprop", alpha=1.5), r"alpha must be a number in \[0, 1\]"),
    Refusal(Call("scale_by_rms", decay=1.0, bias_correction=True), r"decay must be .* \[0, 1\)"),
]
