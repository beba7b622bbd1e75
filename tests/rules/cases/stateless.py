from optimcore import tree
from tests.rules.case import Call, Function, Refusal


def decayed_descent(grad, param):
    return -0.1 * (grad + 0.5 * param)


def decayed_descent_of_trees(grads, params):
    return tree.add_scale(tree.scale(-0.1, grads), -0.05, params)


CASES = [
    Function(Call("set_to_zero")),
    Function(Call("stateless", decayed_descent_of_trees)),
    Function(Call("stateless_with_tree_map", decayed_descent)),
    Refusal(Call("stateless", 0.1), "f must be a function"),
    Refusal(Call("stateless_with_tree_map", None), "f must be a function"),
]
