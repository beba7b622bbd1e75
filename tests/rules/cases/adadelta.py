from tests.rules.case import Call, Class, Function
from tests.rules.problem import MASK

CASES = [
    Function(Call("scale_by_adadelta")),
    Function(Call("adadelta"), peer=Call("adadelta", 1.0)),
    Function(
        Call(
            "adadelta",
            learning_rate=0.5,
            rho=0.7,
            eps=1e-2,
            weight_decay=0.1,
            weight_decay_mask=MASK,
        )
    ),
    Class(Call("Adadelta")),
    Class(Call("Adadelta", lr=0.5, rho=0.7, eps=1e-2, weight_decay=0.1, maximize=True)),
]
