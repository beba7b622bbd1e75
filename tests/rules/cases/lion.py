from tests.rules.case import Call, Function, Refusal
from tests.rules.problem import FALLING_RATE, MASK

CASES = [
    Function(Call("scale_by_lion")),
    Function(Call("scale_by_lion", mode="smooth", smooth_beta=2.0)),
    Function(Call("scale_by_lion", b1=0.3, mode="refined")),
    Function(Call("lion", learning_rate=0.1)),
    Function(Call("lion", learning_rate=FALLING_RATE, b1=0.7, b2=0.8, weight_decay=0.2, mask=MASK)),
    Refusal(Call("scale_by_lion", mode="soft"), "mode must be 'hard', 'smooth' or 'refined'"),
]
