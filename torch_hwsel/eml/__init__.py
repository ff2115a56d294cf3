"""Populations of formulas built from one operator, eml(x, y) = exp(x) - ln(y)."""

from . import ops  # noqa: F401
from .forest import Forest

__all__ = ["Forest"]
