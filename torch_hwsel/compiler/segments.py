"""One segment as it runs: in compiled code, with what that needs around it to behave as eager mode does."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _torch_private as private
from . import runs
from .analysis import Facts
from .modes import Modes
from .recompute import Forward, Hooks


class Copy(torch.autograd.Function):
    """It keeps any strides, since compiled code has them built in. `clone` keeps only those of a dense tensor."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        copy = x.new_empty_strided(x.shape, x.stride())
        span = [copy.untyped_storage().nbytes() // x.itemsize]
        copy.as_strided(span, [1]).copy_(x.as_strided(span, [1]))
        return copy

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


class Segment:
    def __init__(self, eager: Callable[..., Any], facts: Facts, place: str) -> None:
        self._eager, self._facts, self.place = eager, facts, place
        self._compiled: Callable[..., Any] | None = None
        self._route = ""
        self._reason: str | None = None  # why it is no faster
        if facts.unsupported and not facts.is_trivial:
            self.give_up(facts.unsupported)
        # Until the first call shows what the compiled code saves for its backward, assume that it saves everything.
        self._has_run = False
        self._saved_inputs: Sequence[int] = facts.tensors
        self._saved_outputs: Sequence[int] = ()
        self._copied_inputs = facts.free_inputs

    def use(self, compiled: Callable[..., Any], route: str) -> None:
        self._compiled, self._route = compiled, route

    def give_up(self, reason: str) -> None:
        self._compiled, self._reason = None, f"a part runs eagerly{self.place}: {reason}"

    def not_replayed_because(self, reason: str) -> None:
        if self._compiled:
            self._reason = f"a part is not replayed{self.place}: {reason}"

    def __call__(self, *args: Any) -> Sequence[Any]:
        compiled, facts, run = self._compiled, self._facts, runs.current()
        if compiled is None or (facts.written and self._writes_to_shared_memory(args)):
            self._explain()
            return self._eager(*args)
        modes = Modes.current()
        forward = Forward(self._eager, facts, modes, args)
        old = {} if self._has_run else {i: args[i].clone() for i in facts.written}  # The first call may fail halfway.
        try:
            outputs, node, inputs, saved = self._run(compiled, args)
        except Exception as error:
            modes.restore()
            if len(old) < len(facts.written):
                raise
            failure = None if isinstance(error, torch.OutOfMemoryError) else runs.explain(error)
        else:
            if node:
                forward.keep(inputs, saved)
                Hooks(node, forward, run.stay_eager if run else None)
            if run:
                run.routes.add(self._route)
                self._explain()
            return outputs
        for i, value in old.items():
            args[i].data.copy_(value)
        if forward.random:
            forward.random.restore()
        outputs = self._eager(*args)  # If the fault is the script's, this raises torch's own error.
        if failure:
            self.give_up(failure)
            self._explain()
        return outputs

    def for_capture(self, *args: Any) -> Sequence[Any]:
        """A captured call needs no way back, since none of its kernels runs."""
        if self._facts.is_trivial:
            return self._eager(*args)
        if self._compiled is None or (self._facts.written and self._writes_to_shared_memory(args)):
            raise runs.Refusal("some of it runs eagerly")
        return self._run(self._compiled, args)[0]

    def _explain(self) -> None:
        if self._reason and (run := runs.current()):
            run.reasons[self._reason] = None

    def _writes_to_shared_memory(self, args: Sequence[Any]) -> bool:
        """The compiled code was made for separate tensors, and Dynamo has no guard for that."""
        written = {private.storage_id(args[i]) for i in self._facts.written}
        others = (private.storage_id(args[i]) for i in self._facts.variables if i not in self._facts.written)
        return len(written) < len(self._facts.written) or not written.isdisjoint(others)

    def _run(self, compiled: Callable[..., Any], args: Sequence[Any]) -> tuple[list[Any], Any, list[Any], list[Any]]:
        """The outputs, their autograd node, the inputs as it got them, and those of either that it has saved."""
        facts, inputs = self._facts, [*args]
        for i in facts.detached:  # Autograd would otherwise run the nodes behind them, and free what those have saved.
            inputs[i] = inputs[i].detach()
        for i in self._copied_inputs:
            with torch.enable_grad():  # A segment may start inside a `no_grad` block, and leave it.
                inputs[i] = Copy.apply(inputs[i])
        statistics = [args[i] for i in facts.statistics if not args[i].is_inference()]
        versions, node, saved = private.versions(statistics), None, []
        outputs = [*compiled(*inputs)]
        private.set_versions(statistics, versions)  # An earlier eager call may have saved them.
        if facts.result is not None:
            node = outputs[facts.result].grad_fn
            if not self._has_run:
                self._learn(node, inputs, outputs)
            saved = [inputs[i] for i in self._saved_inputs]
            for i in self._saved_outputs:
                if i in facts.free_outputs:
                    outputs[i] = Copy.apply(outputs[i])
                else:
                    saved.append(outputs[i].detach())
        self._has_run = True
        return outputs, node, inputs, saved

    def _learn(self, node: Any, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """A compiler may save a tensor that eager mode leaves free to change. The script then gets a separate copy."""
        if (saved := private.saved_by_compiled_node(node)) is None:
            raise runs.Refusal("its result is a view")
        private.allow_more_backwards(node)
        storages = set(map(private.storage_id, saved))

        def among_them(values: Sequence[Any]) -> list[int]:
            return [
                i for i, t in enumerate(values) if isinstance(t, torch.Tensor) and private.storage_id(t) in storages
            ]

        self._saved_inputs, self._saved_outputs = among_them(inputs), among_them(outputs)
        self._copied_inputs = [
            i for i in self._facts.free_inputs if i in (*self._saved_inputs, *self._facts.overwritten)
        ]
