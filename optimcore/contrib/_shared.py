"""The names from `transforms`, since lazy_loader cannot load from outside this package."""

from optimcore.transforms.muon import MuonDimensionNumbers as MuonDimensionNumbers
from optimcore.transforms.muon import MuonState as MuonState
from optimcore.transforms.muon import muon as muon
from optimcore.transforms.muon import scale_by_muon as scale_by_muon
from optimcore.transforms.soap import SOAPState as SOAPState
from optimcore.transforms.soap import scale_by_soap as scale_by_soap
from optimcore.transforms.soap import soap as soap
