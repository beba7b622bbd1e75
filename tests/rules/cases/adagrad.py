from tests.rules.case import Call, Class, Function
from tests.rules.problem import FALLING_RATE

CASES = [
    Function(Call("scale_by_rss")),
    Function(Call("scale_by_rss", initial_accumulator_value=0.0, eps=0.0)),
    Function(Call("adagrad", learning_rate=0.1)),
    Function(Call("adagrad", learning_rate=FALLING_RATE, initial_accumulator_value=2.0, eps=0.1)),
    Class(Call("Adagrad")),
    Class(
        Call(
            "Adagrad",
            lr=0.1,
            lr_decay=0.2,
            weight_decay=0.1,
            initial_accumulator_value=0.5,
            eps=1e-2,
            maximize=True,
        )
    ),
]
