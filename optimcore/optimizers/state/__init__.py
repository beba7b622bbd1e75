"""An optimizer's state: its storage, and its saved form."""

from optimcore.optimizers import upgrade

upgrade.serve_old_names(__name__, "Address State Whole")
