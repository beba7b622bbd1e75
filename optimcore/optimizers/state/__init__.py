"""An optimizer's state: its storage, and its saved form."""
