"""Trace a user's code on stand-ins for all around it, so that it changes and freezes nothing."""
