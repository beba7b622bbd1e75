"""The names from `transforms`, since lazy_loader cannot load from outside this package."""

from optimcore.transforms.base import Schedule as Schedule
from optimcore.transforms.injection import InjectHyperparamsState as InjectHyperparamsState
from optimcore.transforms.injection import (
    InjectStatefulHyperparamsState as InjectStatefulHyperparamsState,
)
from optimcore.transforms.injection import StatefulSchedule as StatefulSchedule
from optimcore.transforms.injection import WrappedSchedule as WrappedSchedule
from optimcore.transforms.injection import inject_hyperparams as inject_hyperparams
from optimcore.transforms.injection import (
    inject_stateful_hyperparams as inject_stateful_hyperparams,
)
