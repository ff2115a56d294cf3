"""One segment as it runs: in compiled code, with what that needs around it to behave as eager mode does.

Its kernels compile in the background, while Dynamo goes on to the next graph. So the call that traces it still runs it
eagerly, however far the compilers have got, and waits for all of them at its own end.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _torch_private as private
from . import precompile, runs
from .analysis import Facts
from .modes import Modes
from .recompute import Forward, Hooks

_finishing = threading.Lock()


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


def _restride(tensor: torch.Tensor, strides: tuple[int, ...]) -> None:
    """Inductor may give an axis of size 1 any stride. Dynamo's guards see that one too."""
    if all(size == 1 or old == new for size, old, new in zip(tensor.shape, tensor.stride(), strides, strict=True)):
        tensor.data = tensor.data.as_strided(tensor.shape, strides)


class Segment:
    def __init__(self, eager: Callable[..., Any], facts: Facts, place: str) -> None:
        self._eager, self._facts, self.place = eager, facts, place
        self._compiled: Callable[..., Any] | None = None
        self._route = ""
        self._waits: Sequence[Callable[[], None]] | None = None  # for its kernels. None once they are ready.
        self._reason: str | None = None  # why it is no faster
        if facts.unsupported and not facts.is_trivial:
            self.give_up(facts.unsupported)
        # Until the first call shows what the compiled code saves for its backward, assume that it saves everything.
        self._has_run = False
        self._saved_inputs: Sequence[int] = facts.tensors
        self._saved_outputs: Sequence[int] = ()
        self._copied_inputs = facts.free_inputs

    def use(self, compiled: Callable[..., Any], route: str, waits: Sequence[Callable[[], None]]) -> None:
        self._compiled, self._route, self._waits = compiled, route, waits

    def _finish(self, run: runs.Run | None) -> None:
        with _finishing:
            try:
                for wait in self._waits or ():
                    wait()
            except Exception as error:
                self.give_up(runs.explain(error))
                self._explain(run)
            precompile.finish()
            self._waits = None
        if run and self._compiled:
            run.has_new_code = True

    def _stand_in(self, args: Sequence[Any], run: runs.Run) -> Sequence[Any]:
        """Dynamo guards the next graph by the strides of these outputs and of their bases, so both must be final."""
        run.unfinished[self._finish] = run.reasons["a part runs eagerly: its kernels were still compiling"] = None
        outputs = [*self._eager(*args)]
        for i, strides in self._facts.own_outputs.items():
            output = outputs[i]
            if strides not in (None, output.stride()):
                outputs[i] = output.new_empty_strided(output.shape, strides).copy_(output)
            elif private.is_view(output):
                outputs[i] = Copy.apply(output)
        return outputs

    def give_up(self, reason: str) -> None:
        self._compiled, self._reason = None, f"a part runs eagerly{self.place}: {reason}"

    def not_replayed_because(self, reason: str) -> None:
        if self._compiled:
            self._reason = f"a part is not replayed{self.place}: {reason}"

    def __call__(self, *args: Any) -> Sequence[Any]:
        run = runs.current()
        if self._waits is not None:
            if run:
                return self._stand_in(args, run)
            self._finish(run)  # Under `torch.compile`, no call of ours ends later.
        compiled, facts = self._compiled, self._facts
        if compiled is None or (facts.written and self._writes_to_shared_memory(args)):
            self._explain(run)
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
                self._explain(run)
            return outputs
        for i, value in old.items():
            args[i].data.copy_(value)
        if forward.random:
            forward.random.restore()
        outputs = self._eager(*args)  # If the fault is the script's, this raises torch's own error.
        if failure:
            self.give_up(failure)
            self._explain(run)
        return outputs

    def for_capture(self, *args: Any) -> Sequence[Any]:
        """A captured call needs no way back, since none of its kernels runs."""
        if self._facts.is_trivial:
            return self._eager(*args)
        if self._compiled is None or (self._facts.written and self._writes_to_shared_memory(args)):
            raise runs.Refusal("some of it runs eagerly")
        return self._run(self._compiled, args)[0]

    def _explain(self, run: runs.Run | None) -> None:
        if self._reason and run:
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
        for i, strides in facts.own_outputs.items():
            if strides and outputs[i].stride() != strides:
                _restride(outputs[i], strides)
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
