"""The names from `transforms`, since lazy_loader cannot load from outside this package."""

from optimcore.transforms.muon import MuonDimensionNumbers as MuonDimensionNumbers
from optimcore.transforms.muon import MuonState as MuonState
from optimcore.transforms.muon import muon as muon
from optimcore.transforms.muon import scale_by_muon as scale_by_muon
