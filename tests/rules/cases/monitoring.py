import optimcore as oc
from tests.rules.case import Call, Function, Refusal


def energy(updates):
    xp = oc.array_namespace(updates)
    return sum(xp.sum(xp.abs(g) ** 2) for g in oc.tree.leaves(updates))


def magnitudes(updates):
    return oc.tree.map(abs, updates)


CASES = [
    Function(Call("snapshot", "energy", energy)),
    Function(Call("monitor", {"now": magnitudes, "smooth": Call("measure_with_ema", energy, 0.5)})),
    Refusal(Call("snapshot", energy, "energy"), "measure must be a function"),
    Refusal(Call("monitor", [energy]), "measures must map names"),
]
