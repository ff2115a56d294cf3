"""How the threads of a workgroup join their values."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..device import tensors
from . import shader
from .shader import THREADS, TYPES

# A driver's maximum may drop NaN.
_IN_SUBGROUP = {
    "add": "subgroupAdd({0})",
    "mul": "subgroupMul({0})",
    "max": "select(subgroupMax({0}), nan(), subgroupAny(is_nan({0})))",
    "min": "select(subgroupMin({0}), nan(), subgroupAny(is_nan({0})))",
}


class Team(NamedTuple):
    """The threads that share one result. A workgroup holds `THREADS // lanes` teams, each at its own seat."""

    lanes: int
    interleaved: bool  # whether neighbouring threads are in neighbouring teams, rather than in one
    in_subgroups: bool

    @classmethod
    def on(cls, tensor: torch.Tensor, lanes: int, interleaved: bool = False) -> "Team":
        """Only a whole workgroup uses subgroups, since WGSL does not say which threads share one."""
        return cls(lanes, interleaved, lanes == THREADS and tensors.block_of(tensor).runtime.has_subgroups)

    @property
    def seats(self) -> int:
        return THREADS // self.lanes

    @property
    def lane(self) -> str:
        return f"(thread / {self.seats}u)" if self.interleaved else f"(thread % {self.lanes}u)"

    @property
    def seat(self) -> str:
        return f"(thread % {self.seats}u)" if self.interleaved else f"(thread / {self.lanes}u)"

    def memory(self, values: int, kind: str = "f") -> str:
        """What `fold` needs declared, for that many values at once."""
        return f"var<workgroup> totals: array<array<{TYPES[kind]}, {THREADS}>, {values}>;\n" if self.lanes > 1 else ""

    def fold(self, names: Sequence[str], join: str, kind: str = "f") -> str:
        """Statements that set each of these variables, in every lane, to the team's. All threads must reach them."""

        def each(statement: str) -> str:
            return "".join(statement.replace("$", name).replace("@", f"totals[{n}]") for n, name in enumerate(names))

        pair = shader.JOINS[join][kind == "i"].format
        if self.lanes == 1:
            return ""
        if self.in_subgroups and kind == "f":
            return f"""workgroupBarrier(); {each(f"$ = {_IN_SUBGROUP[join].format('$')};")}
              if subgroup_lane == 0u {{ {each("@[subgroup] = $;")} }}
              workgroupBarrier(); {each("$ = @[0];")}
              for (var other = 1u; other < subgroups; other++) {{ {each(f"$ = {pair('$', '@[other]')};")} }}\n"""
        apart = self.seats if self.interleaved else 1
        text = f"workgroupBarrier(); {each('@[thread] = $;')}"
        for reach in (self.lanes >> level for level in range(1, self.lanes.bit_length())):
            step = each(f"$ = {pair('$', f'@[thread + {reach * apart}u]')}; @[thread] = $;")
            text += f"workgroupBarrier(); if {self.lane} < {reach}u {{ {step} }}\n"
        return f"{text} workgroupBarrier(); {each(f'$ = @[thread - {self.lane} * {apart}u];')}\n"
