from tests.rules.case import Call, Class, Function, Refusal
from tests.rules.problem import FALLING_RATE


def averaged_descent(rate, decay):
    return Call("chain", Call("ema", decay, debias=False), Call("scale", -rate))


CASES = [
    Function(Call("trace", decay=0.9)),
    Function(Call("trace", decay=0.5, nesterov=True)),
    Function(Call("ema", decay=0.9)),
    Function(Call("ema", decay=0.5, debias=False)),
    Function(Call("sgd", learning_rate=0.1)),
    Function(Call("sgd", learning_rate=FALLING_RATE, momentum=0.8, nesterov=True)),
    Class(Call("SGD")),
    Class(Call("SGD", lr=0.1, momentum=0.9)),
    Class(Call("SGD", lr=0.1, momentum=0.8, nesterov=True, weight_decay=0.1, maximize=True)),
    Class(Call("SGD", lr=0.1, momentum=0.8, dampening=0.3), extra_keys=("step",)),
    Class(Call("SGD", lr=0.1, dampening=0.3, weight_decay=0.1)),
    Class(Call("Momentum"), peer=averaged_descent(0.01, 0.9)),
    Class(Call("Momentum", lr=0.2, momentum=0.5), peer=averaged_descent(0.2, 0.5)),
    Refusal(Call("SGD", nesterov=True), "needs a momentum above 0"),
    Refusal(Call("SGD", momentum=0.9, dampening=0.1, nesterov=True), "a dampening of 0"),
    Refusal(Call("Momentum", momentum=1.0), r"momentum must be a number in \[0, 1\)"),
]
