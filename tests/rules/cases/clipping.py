from tests.rules.case import Call, Function, Refusal

CASES = [
    Function(Call("clip", max_delta=0.4), complex=False),
    Function(Call("clip_by_global_norm", max_norm=2.0)),
    Function(Call("clip_by_global_norm", max_norm=float("inf"))),
    Refusal(Call("clip_by_global_norm", 0), "max_norm must be a number above 0"),
]
