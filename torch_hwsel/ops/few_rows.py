"""The linear layers of a decode step, for `hw.compile`, with the norm before them and the gate or the sum after."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F

from hwsel_kernels.runtime.builder import Builder

from .. import _torch_private as private
from .._dispatch.op import Op
from .._dispatch.registry import register
from .._dispatch.toolchain import covers, multiplies

_GATES = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": functools.partial(F.gelu, approximate="tanh")}


@register(
    "_few_rows(Tensor x, Tensor first, Tensor? second=None, Tensor? third=None, Tensor? first_bias=None, "
    "Tensor? second_bias=None, Tensor? third_bias=None, str? gate=None, Tensor? residual=None, Tensor? gain=None, "
    "float offset=0.0, float eps=0.0) -> Tensor"
)
class FewRows(Op):
    """The layers' results stand side by side, or with a gate give `gate(first) * second`. All have a bias, or none.

    With a gain, `x` first goes through an RMS norm that scales by `offset + gain`.
    """

    x: torch.Tensor
    first: torch.Tensor
    second: torch.Tensor | None = None
    third: torch.Tensor | None = None
    first_bias: torch.Tensor | None = None
    second_bias: torch.Tensor | None = None
    third_bias: torch.Tensor | None = None
    gate: str | None = None
    residual: torch.Tensor | None = None
    gain: torch.Tensor | None = None
    offset: float = 0.0
    eps: float = 0.0

    has_backward = False

    def _layers(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        return (self.first, self.second, self.third), (self.first_bias, self.second_bias, self.third_bias)

    def reference(self) -> torch.Tensor:
        x = self.x
        with torch.autocast(x.device.type, enabled=False):
            if self.gain is not None:
                x = F.rms_norm(x, x.shape[-1:], (self.offset + self.gain).to(x.dtype), self.eps)
            parts = [
                F.linear(x, weight, bias) for weight, bias in zip(*self._layers(), strict=True) if weight is not None
            ]
            out = _GATES[self.gate](parts[0]) * parts[1] if self.gate else torch.cat(parts, -1)  # type: ignore[operator]
        return out if self.residual is None else out.add_(self.residual)

    def covered(self) -> bool:
        """A graph for any batch is traced with the kernel, and a large batch then gets the reference."""
        if not (covers(*self.tensors()) and multiplies(self.x.device)):
            return False
        from hwsel_kernels import few_rows

        rows = math.prod(map(private.size_hint, self.x.shape[:-1]))
        return rows == 1 or (rows <= few_rows.MOST_ROWS and self.x.itemsize == 2 and self.gain is None)

    def plan(self, builder: Builder) -> Any:
        from hwsel_kernels import few_rows

        norm = self.gain, self.offset, self.eps
        return few_rows.plan(builder, self.x, *self._layers(), self.gate, self.residual, norm)

    def allocate(self) -> torch.Tensor:
        counts = [len(weight) for weight in self._layers()[0] if weight is not None]
        return self.x.new_empty(*self.x.shape[:-1], counts[0] if self.gate else sum(counts))
