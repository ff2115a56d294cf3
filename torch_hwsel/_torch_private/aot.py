"""AOTAutograd, which makes ATen graphs of a forward and its backward, and their autograd node."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from . import patching
from .dynamo import hidden_from_dynamo

_SETTINGS = {
    "donated_buffer": False,  # A second backward needs the saved tensors again.
    "backward_pass_autocast": "off",  # Scripts call `backward` outside of autocast.
    "force_non_lazy_backward_lowering": True,  # A failure must come while we can still fall back.
}


def aot_settings() -> Any:
    return patching.overriding("torch._functorch.config", _SETTINGS)


def cache_tag(tag: str) -> Any:
    return patching.overriding("torch.compiler.config", {"cache_key_tag": tag})


@contextlib.contextmanager
def apart_from_frame() -> Iterator[None]:
    """Compile a graph whose inputs are not the frame's, though it shares the frame's symbolic sizes."""
    context = torch._guards.TracingContext(torch._guards.TracingContext.get().fake_mode)
    # That pass would have Dynamo start again, with a constant for each of the frame's floats that this graph lacks.
    tensorify = "torch._functorch._aot_autograd.graph_compile:tensorify_python_scalars"
    with torch._guards.tracing(context), patching.wrapping(tensorify, lambda *args, **kwargs: None):
        yield


def aot_autograd(
    graph: torch.fx.GraphModule,
    inputs: list[Any],
    compile_aten: Callable[[Any], Any],
    rewrite_joint: Callable[[torch.fx.Graph], None] = lambda graph: None,
) -> Any:
    """`compile_aten` turns the forward graph, and the backward one, into a function that takes and empties a list.

    `rewrite_joint` sees both as one graph, before it is decided what to save and what to recompute.
    """
    from torch._functorch.aot_autograd import aot_module_simplified
    from torch._functorch.partitioners import min_cut_rematerialization_partition
    from torch._inductor import config

    def compiler(gm: torch.fx.GraphModule, example_inputs: Any) -> Any:
        compiled = compile_aten(gm)
        compiled._boxed_call = True
        return compiled

    def partition(joint: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        rewrite_joint(joint.graph)
        return min_cut_rematerialization_partition(joint, *args, **kwargs)

    with config.patch(fallback_random=True):  # The partitioner then keeps every random op, in its place.
        return aot_module_simplified(graph, inputs, compiler, compiler, partition, keep_inference_input_mutations=True)


def saved_by_compiled_node(node: Any) -> list[torch.Tensor] | None:
    """What AOTAutograd's autograd node keeps for its backward. None for any other node."""
    if node is None or node.name() != "CompiledFunctionBackward":
        return None
    return [*node.saved_tensors, *getattr(node, "_tensors_no_vc_check", ())]


def take_over_backward(node: Any, backward: Callable[[Any, Any, Callable[[], Any]], Any]) -> None:
    """This node of AOTAutograd's, and each later one for its graph, calls `backward(node, gradient, compiled)`.

    The graph must have one differentiable result, and no donated buffers.
    """
    function = node._forward_cls
    compiled = function.backward

    @hidden_from_dynamo
    def ours(ctx: Any, *given: Any) -> Any:
        gradients = given[0] if type(given[0]) is list else given
        return backward(
            ctx, next((each for each in gradients if each is not None), None), lambda: compiled(ctx, *given)
        )

    function.backward = staticmethod(ours)
    # AOTAutograd would go by the process's setting for donated buffers, and refuse a second backward.
    function.metadata.bw_donated_idxs = function.metadata.bw_donated_idxs or []
