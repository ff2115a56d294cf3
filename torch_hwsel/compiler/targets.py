"""The compiler for each type of device. The wgpu bridge adds its own."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .. import _torch_private as private


class Target(NamedTuple):
    compile: Callable[[torch.fx.GraphModule, list[Any]], Callable[..., Any]]  # takes a segment and its fake inputs
    route: str  # its name in the report
    cuts_blocks: bool  # whether to compile repeated blocks once, at the price of a call for each


def _inductor(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    # With these, random ops draw what they would draw eagerly, and a cast to a half type still rounds.
    return private.inductor(graph, inputs, fallback_random=True, emulate_precision_casts=True)


TARGETS = dict.fromkeys(("cpu", "cuda", "xpu"), Target(_inductor, "compiled", cuts_blocks=True))


def unsupported(device_type: str) -> str | None:
    return None if device_type in TARGETS else f"there is no compiler for {device_type}"
