"""The nearest point of a set, for a tree taken as one vector, and a rule that stays in the set.

Each leaf keeps its shape, its library and its floating dtype.
"""

from optimcore.projections.boxes import (
    projection_box,
    projection_hypercube,
    projection_linf_ball,
    projection_non_negative,
)
from optimcore.projections.l1 import projection_l1_ball, projection_l1_sphere, projection_simplex
from optimcore.projections.l2 import projection_l2_ball, projection_l2_sphere
from optimcore.projections.planes import (
    projection_halfspace,
    projection_hyperplane,
    projection_vector,
)
from optimcore.projections.transformation import projected

__all__ = [
    "projected",
    "projection_box",
    "projection_halfspace",
    "projection_hypercube",
    "projection_hyperplane",
    "projection_l1_ball",
    "projection_l1_sphere",
    "projection_l2_ball",
    "projection_l2_sphere",
    "projection_linf_ball",
    "projection_non_negative",
    "projection_simplex",
    "projection_vector",
]
