"""The optimizer classes, with PyTorch's arguments, numbers and state keys."""

from optimcore.optimizers.classes.adafactor import Adafactor
from optimcore.optimizers.classes.adagrad import Adadelta, Adagrad, RMSprop
from optimcore.optimizers.classes.adam import Adam, AdamW
from optimcore.optimizers.classes.adam_variants import Adamax, NAdam, RAdam
from optimcore.optimizers.classes.adan import Adan
from optimcore.optimizers.classes.lamb import LAMB
from optimcore.optimizers.classes.lbfgs import LBFGS
from optimcore.optimizers.classes.muon import Muon, MuonAdamW
from optimcore.optimizers.classes.sgd import ASGD, SGD, Momentum
from optimcore.optimizers.classes.signs import Lion, Rprop

__all__ = [
    "ASGD",
    "LAMB",
    "LBFGS",
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Adan",
    "Lion",
    "Momentum",
    "Muon",
    "MuonAdamW",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
]
