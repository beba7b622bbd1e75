from tests.rules.case import Call, Class, Function, Refusal
from tests.rules.problem import FALLING_RATE, matrices

UNUSUAL = {"b1": 0.7, "b2": 0.8, "eps": 1e-2, "eps_root": 1e-3}
UNUSUAL_CLASS = {"lr": 0.05, "betas": (0.7, 0.8), "eps": 1e-2, "weight_decay": 0.1}

CASES = [
    Function(Call("scale_by_adam")),
    Function(Call("scale_by_adam", **UNUSUAL, nesterov=True)),
    Function(Call("adam", learning_rate=0.1)),
    Function(Call("adam", learning_rate=FALLING_RATE, **UNUSUAL, nesterov=True)),
    Function(Call("adamw", learning_rate=0.1)),
    Function(
        Call("adamw", learning_rate=0.1, **UNUSUAL, weight_decay=0.2, mask=matrices, nesterov=True)
    ),
    Function(Call("scale_by_amsgrad")),
    Function(Call("scale_by_amsgrad", **UNUSUAL, bias_correction_mu=False)),
    Function(Call("amsgrad", learning_rate=0.1)),
    Function(Call("amsgrad", learning_rate=0.1, **UNUSUAL, bias_correction_nu=False)),
    Function(Call("scale_by_adamax")),
    Function(Call("adamax", learning_rate=0.1)),
    Function(Call("adamax", learning_rate=FALLING_RATE, b1=0.7, b2=0.8, eps=1e-2)),
    Class(Call("Adam")),
    Class(Call("Adam", **UNUSUAL_CLASS, maximize=True)),
    Class(Call("Adam", **UNUSUAL_CLASS, amsgrad=True)),
    Class(Call("Adam", **UNUSUAL_CLASS, decoupled_weight_decay=True)),
    Class(Call("AdamW")),
    Class(Call("AdamW", **UNUSUAL_CLASS, amsgrad=True, maximize=True)),
    Class(Call("NAdam")),
    Class(Call("NAdam", **UNUSUAL_CLASS, momentum_decay=0.5)),
    Class(Call("NAdam", **UNUSUAL_CLASS, decoupled_weight_decay=True, maximize=True)),
    Class(Call("Adamax")),
    Class(Call("Adamax", **UNUSUAL_CLASS, maximize=True)),
    Refusal(Call("adam", 0.1, b1=1.0), r"b1 must be a number in \[0, 1\), not 1.0"),
    Refusal(Call("adam", float("inf")), "learning_rate must be a finite number"),
    Refusal(Call("scale_by_adam", momentum_decay=0.004), "nesterov=True"),
    Refusal(Call("Adam", betas=(0.9, 1.0)), r"betas\[1\] must be a number in \[0, 1\)"),
    Refusal(Call("Adam", betas=0.9), "betas must be a tuple of 2 numbers"),
    Refusal(Call("Adamax", betas=(0.9, 0.99, 0.999)), "betas must be a tuple of 2 numbers"),
]
