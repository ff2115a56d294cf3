"""Populations of formulas built from one operator, eml(x, y) = exp(x) - ln(y)."""

from .forest import Forest

__all__ = ["Forest"]
