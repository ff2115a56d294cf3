"""What the nodes of Dynamo's graphs call and hold."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx._lazy_graph_module import _LazyGraphModule

_c: Any = torch._C
ENTER_AUTOCAST, EXIT_AUTOCAST = torch.amp._enter_autocast, torch.amp._exit_autocast
SET_GRAD_ENABLED, LOG_API_USAGE = _c._set_grad_enabled, _c._log_api_usage_once
PAD = _c._nn.pad  # Dynamo puts this in the place of `F.pad`.
HigherOrderOperator = torch._ops.HigherOrderOperator
# Functions of ours that graphs call, and whose result depends on nothing else. A graph with any other is not cached.
PURE_FUNCTIONS: list[Any] = []


def as_leaf(tensor: torch.Tensor) -> torch.Tensor:
    """What a graph has for `requires_grad_()`."""
    return tensor.detach().requires_grad_()


def forward_of(module: torch.fx.GraphModule) -> Callable[..., Any]:
    """Its generated code. Dynamo's modules have a stand-in until their first call, which goes through `__call__`."""
    _LazyGraphModule.force_recompile(module)
    return module.forward


def is_checkpoint(target: Any) -> bool:
    return isinstance(target, HigherOrderOperator) and target.name() == "tag_activation_checkpoint"


def namespace_of(target: Any) -> str | None:
    """None if it is no op of `torch.ops`."""
    if isinstance(target, torch._ops.OpOverloadPacket):
        return str(target._qualified_op_name.partition("::")[0])
    return target.namespace if isinstance(target, torch._ops.OpOverload) else None


def has_fixed_address(value: Any) -> bool:
    """As a module's parameters and buffers have, and what `mark_static_address` has marked."""
    return isinstance(value, torch.nn.Parameter) or getattr(value, "_dynamo_static_input_type", None) is not None


def has_sharded_weights(graph: torch.fx.Graph) -> bool:
    """Of Dynamo's own graph. FSDP gathers those for a call, and frees them afterwards."""
    sources = (getattr(node.meta.get("grapharg"), "source", None) for node in graph.find_nodes(op="placeholder"))
    return any(source and source.guard_source.is_fsdp_module() for source in sources)


def forget_inputs(graph: torch.fx.Graph) -> None:
    """In a copy of Dynamo's graph. Its placeholders have weak references to the real tensors."""
    for node in graph.find_nodes(op="placeholder"):
        node.meta.pop("grapharg", None)
