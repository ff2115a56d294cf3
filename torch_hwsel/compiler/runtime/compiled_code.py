"""A compiler's function, with the copies and strides that make its tensors behave as eager mode's do."""

import collections
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ... import _torch_private as private
from .. import values
from ..partition.metadata import GraphMetadata
from ..reasons import Cause, Unsupported
from . import copies, recompute


class Outcome(NamedTuple):
    outputs: list[Any]
    node: Any  # the result's autograd node
    inputs: list[Any]  # as the function got them
    saved: list[torch.Tensor]  # those of the inputs and outputs that the node holds


def _restride(tensor: torch.Tensor, strides: tuple[int, ...]) -> None:
    """Inductor may pad a result's rows, and give an axis of size 1 any stride. Dynamo's guards see that one too."""
    if all(size == 1 or old == new for size, old, new in zip(tensor.shape, tensor.stride(), strides, strict=True)):
        tensor.data = tensor.data.as_strided(tensor.shape, strides)
    else:
        tensor.data = tensor.new_empty_strided(tensor.shape, strides).copy_(tensor.data)


class CompiledCode:
    def __init__(self, function: Callable[..., Any], meta: GraphMetadata, route: str, warm_up_runs: int) -> None:
        self._function, self._meta, self.route, self.warm_up_runs = function, meta, route, warm_up_runs
        self._has_run = False  # Its first run, in the check, shows what it saves for its backward.
        self._saved_inputs: Sequence[int] = ()
        self._saved_outputs: Sequence[int] = ()
        self._copied_inputs: Sequence[list[int]] = ()  # in batches
        self.backups = recompute.Backups(meta, (), ())

    def __call__(self, *args: Any) -> list[Any]:
        return self.run(args).outputs

    def run(self, args: Sequence[Any]) -> Outcome:
        meta, inputs = self._meta, [*args]
        for i in meta.inputs.detached:  # Autograd would run the nodes behind them, and free what those have saved.
            inputs[i] = inputs[i].detach()
        if self._copied_inputs or meta.inputs.scattered:
            with torch.enable_grad():  # A partition may start inside a `no_grad` block, and leave it.
                for i in meta.inputs.scattered:
                    inputs[i] = inputs[i].clone()
                for batch in self._copied_inputs:
                    for i, copy in zip(batch, copies.copies_of([inputs[i] for i in batch]), strict=True):
                        inputs[i] = copy
        statistics = [args[i] for i in meta.inputs.statistics if not args[i].is_inference()]
        versions, node, saved = private.versions(statistics), None, []
        outputs = [*self._function(*inputs)]
        private.set_versions(statistics, versions)  # An earlier eager call may have saved them.
        for i, layout in meta.unaliased_outputs.items():
            if layout and outputs[i].stride() != (strides := layout.strides_for(outputs[i])):
                _restride(outputs[i], strides)
        if meta.result is not None:
            node = outputs[meta.result].grad_fn
            if not self._has_run:
                self._learn(node, inputs, outputs)
            saved = [inputs[i] for i in self._saved_inputs]
            for i in self._saved_outputs:
                if i in meta.unsaved_outputs:
                    outputs[i] = copies.copy_of(outputs[i])
                else:
                    saved.append(outputs[i].detach())
        self._has_run = True
        return Outcome(outputs, node, inputs, saved)

    def _learn(self, node: Any, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """A compiler may save a tensor that eager mode leaves free to change. The script then gets a separate copy."""
        if (saved := private.saved_by_compiled_node(node)) is None or len(node.needs_input_grad) != len(inputs):
            raise Unsupported(Cause.MUTATION, "its result is a view, or does not come straight from the compiled code")
        private.take_over_backward(node, recompute.compiled_backward)
        held, meta, batches = set(map(private.storage_id, saved)), self._meta, collections.defaultdict(list)
        self._saved_inputs, self._saved_outputs = (
            [i for i, storage in values.storages(each).items() if storage in held] for each in (inputs, outputs)
        )
        for i in meta.inputs.unsaved:
            if i in (*self._saved_inputs, *meta.inputs.overwritten) and i not in meta.inputs.scattered:
                is_dense_weight = i not in meta.inputs.variables and inputs[i].is_contiguous()
                batches[(inputs[i].dtype, inputs[i].requires_grad) if is_dense_weight else i].append(i)
        self._copied_inputs = [*batches.values()]
        copied = {*meta.inputs.scattered, *itertools.chain(*self._copied_inputs)}
        self.backups = recompute.Backups(meta, inputs, [i for i in meta.inputs.backed_up if i not in copied])
