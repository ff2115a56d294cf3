"""LSTM and GRU cells. torch assumes that an outside backend has fused ones, which even the CPU lacks.

These are made of other ops and run above autograd, so they need no backward of their own.
"""

import torch

from .dispatch import COMPOSITES, aten

Bias = torch.Tensor | None


def _biased(gates: torch.Tensor, bias: Bias) -> torch.Tensor:
    return gates if bias is None else gates + bias


def lstm_cell(
    from_input: torch.Tensor,
    from_hidden: torch.Tensor,
    cell: torch.Tensor,
    input_bias: Bias = None,
    hidden_bias: Bias = None,
) -> tuple[torch.Tensor, ...]:
    gates = _biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)
    admit, keep, candidate, emit = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def gru_cell(
    from_input: torch.Tensor,
    from_hidden: torch.Tensor,
    hidden: torch.Tensor,
    input_bias: Bias = None,
    hidden_bias: Bias = None,
) -> tuple[torch.Tensor, ...]:
    x, h = _biased(from_input, input_bias).chunk(3, 1), _biased(from_hidden, hidden_bias).chunk(3, 1)
    candidate = (x[2] + (x[0] + h[0]).sigmoid() * h[2]).tanh()
    return candidate + (x[1] + h[1]).sigmoid() * (hidden - candidate), hidden.new_empty(0)


COMPOSITES[aten._thnn_fused_lstm_cell.default] = lstm_cell
COMPOSITES[aten._thnn_fused_gru_cell.default] = gru_cell
