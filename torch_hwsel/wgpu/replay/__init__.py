"""Launches that were recorded once are sent again, for single ops and for whole graphs."""
