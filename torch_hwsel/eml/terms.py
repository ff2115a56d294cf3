"""The guarded exp and log that make up eml, and their slopes, in ATen."""

import torch

from .. import _torch_private as private
from .program import EXP, LOG, ROOT

LARGEST_EXPONENT, SMALLEST_ARGUMENT = 50.0, 1e-12


def _guarded(value: torch.Tensor, low: float, high: float | None) -> torch.Tensor:
    if not (value.requires_grad or private.forward_ad_active()):
        return value.clamp(low, high)
    # Exactly at a bound, clamp's slope is 1 in some versions of torch and 0 in others. Ours is 1.
    clamped = value.detach().clamp(low, high)
    return torch.where(value == clamped, value, clamped)


def term(value: torch.Tensor, role: int) -> torch.Tensor:
    if role == EXP:
        return _guarded(value, -LARGEST_EXPONENT, LARGEST_EXPONENT).exp()
    return _guarded(value, SMALLEST_ARGUMENT, None).log() if role == LOG else value


def slope(value: torch.Tensor, role: int) -> torch.Tensor:
    """Of the parent's difference, so the log's is negative. It is zero past a guard, and at NaN."""
    if role == EXP:
        return torch.where(value.abs() <= LARGEST_EXPONENT, term(value, EXP), 0)
    if role == LOG:
        return torch.where(value >= SMALLEST_ARGUMENT, -1 / _guarded(value, SMALLEST_ARGUMENT, None), 0)
    return torch.ones_like(value)


def chain(gradient: torch.Tensor, slopes: torch.Tensor) -> torch.Tensor:
    """A guard stops even an infinite gradient, as `clamp`'s backward does."""
    return torch.where(slopes == 0, 0, gradient * slopes)


def of_variables(x: torch.Tensor) -> torch.Tensor:
    """From [rows, variables], each variable's three terms: [3 * variables, rows]."""
    return torch.stack([term(x.T, role) for role in range(3)], 1).flatten(0, 1)


def of_constants(constants: torch.Tensor, roles: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each constant's term, with a zero after the last, and its slope."""
    terms, slopes = (
        torch.where(roles == EXP, f(constants, EXP), torch.where(roles == LOG, f(constants, LOG), f(constants, ROOT)))
        for f in (term, slope)
    )
    return torch.cat([terms, terms.new_zeros(1)]), slopes
