from tests.rules.case import Call, Function

CASES = [
    Function(Call("keep_params_nonnegative"), complex=False),
    Function(Call("zero_nans")),
]
