"""Populations of formulas built from one operator, eml(x, y) = exp(x) - ln(y)."""

# Importing torch sets off the registration of our ops. That must come before any module here is half imported.
import torch  # noqa: F401

from . import ops  # noqa: F401
from .forest import Forest

__all__ = ["Forest"]
