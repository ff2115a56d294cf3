"""The autograd engine, and the counts by which it notices changes in place."""

import operator
from typing import Any

import torch

_c: Any = torch._C
any_requires_grad = _c._any_requires_grad
backward_keeps_graph = _c._autograd._get_current_graph_task_keep_graph
set_versions = _c._autograd._unsafe_set_version_counter
_version = operator.attrgetter("_version")


def versions(tensors: list[torch.Tensor]) -> list[int]:
    """How often each was changed in place."""
    try:
        return [*map(_version, tensors)]
    except RuntimeError:  # An inference tensor keeps no count.
        return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def saved_tensors_are_hooked() -> bool:
    """As they are in a non-reentrant checkpoint, both in its forward and in its recomputation."""
    return _c._autograd._top_saved_tensors_default_hooks(True) is not None


def in_autograd_function() -> bool:
    """Whether this is a backward pass, or the forward of a `torch.autograd.Function`."""
    return _c._current_graph_task_id() != -1 or not (_c._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def backward_runs_all_after(node: Any) -> bool:
    """Whether the present pass wants each of a node's gradients. It may have been given only some `inputs`."""
    if torch.autograd._is_checkpoint_valid():  # It has been given none.
        return True
    for after, _ in node.next_functions:
        try:
            if after is not None and not _c._will_engine_execute_node(after):
                return False
        except RuntimeError:  # `autograd.grad` is to return this leaf's gradient.
            continue
    return True
