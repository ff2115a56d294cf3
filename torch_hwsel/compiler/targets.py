"""The compiler for each type of device. The wgpu bridge adds its own."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .. import _torch_private as private
from . import kernels
from .cuda_graphs import Memory


class Target(NamedTuple):
    compile: Callable[[torch.fx.GraphModule, list[Any]], Callable[..., Any]]  # takes a segment and its fake inputs
    route: str  # its name in the report
    cuts_blocks: bool  # whether to compile repeated blocks once, at the price of a call for each
    graphs: type[Memory] | None = None  # what captures compiled code, where that can be done
    runs_to_settle: int = 0  # how often its code runs in some other way, before the way that then lasts


def _inductor(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    device = next((t.device for t in inputs if isinstance(t, torch.Tensor) and not t.is_cpu), torch.device("cpu"))
    choices = kernels.choices(device)
    # Inductor would turn convolutions to channels-last, where the CPU's have up to three times the rounding error.
    layout = {"layout_optimization": False} if device.type == "cpu" else {}
    return private.inductor(
        graph,
        inputs,
        fallback_random=True,  # Random ops draw what they would draw eagerly.
        emulate_precision_casts=True,  # A cast to a half type still rounds.
        joint_custom_pre_pass=choices and private.inductor_pass(kernels.swap_aten, choices),
        **layout,
    )


TARGETS = dict.fromkeys(("cpu", "xpu"), Target(_inductor, "compiled", cuts_blocks=True))
TARGETS["cuda"] = Target(_inductor, "compiled", cuts_blocks=True, graphs=Memory)


def prepare(device_type: str) -> None:
    """Before Dynamo traces a function."""
    if device_type in ("cuda", "xpu"):
        private.start_inductors_workers()


def unsupported(device_type: str) -> str | None:
    return None if device_type in TARGETS else f"there is no compiler for {device_type}"
