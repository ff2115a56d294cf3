"""One segment as it runs: in compiled code, with what that needs around it to behave as eager mode does.

Its kernels compile in the background, while Dynamo goes on to the next graph. So the call that traces it still runs it
eagerly, however far the compilers have got, and waits for all of them at its own end. The next call checks it.
"""

import collections
import itertools
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from .. import _torch_private as private
from . import buffers, check, other_threads, precompile, recompute, runs
from .analysis import Facts
from .buffers import Copy
from .forms import Forms
from .modes import Modes
from .targets import Target

CHECKED_SIZES = (1, 2, 3, 4, 8, 16, 32)  # Code for any size is checked on the first that comes, the second, and so on.
_MOST_INCONCLUSIVE = 3
_finishing = threading.Lock()


def _restride(tensor: torch.Tensor, strides: tuple[int, ...]) -> None:
    """Inductor may pad a result's rows, and give an axis of size 1 any stride. Dynamo's guards see that one too."""
    if all(size == 1 or old == new for size, old, new in zip(tensor.shape, tensor.stride(), strides, strict=True)):
        tensor.data = tensor.data.as_strided(tensor.shape, strides)
    else:
        tensor.data = tensor.new_empty_strided(tensor.shape, strides).copy_(tensor.data)


class Segment:
    def __init__(self, forms: Forms, facts: Facts, place: str) -> None:
        self._forms, self.facts, self.place = forms, facts, place
        self._compiled: Callable[..., Any] | None = None
        self._route, self._runs_to_settle = "", 0
        self._waits: Sequence[Callable[[], None]] | None = None  # for its kernels. None once they are ready.
        self._reason: str | None = None  # why it is no faster
        if facts.unsupported and not facts.is_trivial:
            self.give_up(facts.unsupported)
        self._sizes: set[Hashable] | None = set()  # those that it has served. None once no check is left.
        self._inconclusive = 0
        self._has_run = False  # Its first run, in the check, shows what the compiled code saves for its backward.
        self._saved_inputs: Sequence[int] = ()
        self._saved_outputs: Sequence[int] = ()
        self._copied_inputs: Sequence[list[int]] = ()  # in batches
        self._backups = recompute.Backups(facts, (), ())

    def use(self, compiled: Callable[..., Any], target: Target, waits: Sequence[Callable[[], None]]) -> None:
        self._compiled, self._waits = compiled, waits
        self._route, self._runs_to_settle = target.route, target.runs_to_settle

    def _finish(self, run: runs.Run | None) -> None:
        if self.facts.device.type == "cuda":
            check.load_kernels(self.facts.device)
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

    def _eager(self, args: Sequence[Any]) -> Sequence[Any]:
        """Later segments, and Dynamo's guards on the next graph, expect the strides that were traced."""
        if self.facts.is_trivial:
            return self._forms.rewritten(*args)
        outputs = [*self._forms.original(*args)]
        for i, strides in self.facts.own_outputs.items():
            if strides not in (None, outputs[i].stride()):
                with torch.enable_grad():
                    outputs[i] = outputs[i].new_empty_strided(outputs[i].shape, strides).copy_(outputs[i])
        return outputs

    def _stand_in(self, args: Sequence[Any], run: runs.Run) -> Sequence[Any]:
        """Dynamo also guards the next graph by the bases of these outputs, and compiled ones have none."""
        run.unfinished[self._finish] = run.reasons["a part runs eagerly: its kernels were still compiling"] = None
        outputs = [*self._eager(args)]
        for i in self.facts.own_outputs:
            if private.is_view(outputs[i]):
                outputs[i] = Copy.apply(outputs[i])
        if self.facts.result is not None and (node := outputs[self.facts.result].grad_fn):
            self._watch_weights(node, args)
        return outputs

    def _watch_weights(self, node: Any, args: Sequence[Any]) -> None:
        """Autograd cannot see a change through `.data`. Compiled code recomputes from weights, so it would differ."""
        others = *self.facts.variables, *self.facts.written
        weights = [args[i].detach() for i in self.facts.tensors if i not in others and args[i].is_floating_point()]
        if not (weights := [weight for weight in weights if weight.device == self.facts.device]):
            return

        def sums() -> torch.Tensor:
            return torch.stack([weight.sum(dtype=torch.float32) for weight in weights]).nan_to_num()

        versions, before, give_up = private.versions(weights), sums(), weakref.WeakMethod(self.give_up)

        @private.hidden_from_dynamo
        def before_backward(gradients: Any) -> None:
            handle.remove()
            changes = zip((sums() != before).tolist(), versions, private.versions(weights), strict=True)
            if any(differs and was == now for differs, was, now in changes) and (method := give_up()):
                method("the script changes its weights through `.data` between the forward and the backward")

        handle = node.register_prehook(before_backward)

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
        compiled, facts = self._compiled, self.facts
        if (
            compiled is None
            or (facts.written and self._writes_to_shared_memory(args))
            or (self._sizes is not None and not self._is_trusted(compiled, args, run))
        ):
            self._explain(run)
            return self._eager(args)
        # A repeated forward must draw what this one does.
        with other_threads.held_back_if(facts.is_random and facts.result is not None):
            return self._serve(compiled, args, run)

    def _serve(self, compiled: Callable[..., Any], args: Sequence[Any], run: runs.Run | None) -> Sequence[Any]:
        modes, facts = Modes.current(), self.facts
        forward = recompute.Forward(self._forms.rewritten, facts, modes, args, run)
        try:
            outputs, node, inputs, saved = self._run(compiled, args)
        except Exception as caught:
            error = caught
        else:
            if node:
                forward.keep(inputs, saved, self._backups, self._backups.joined(inputs))
                node.set_materialize_grads(False)
                node.hwsel_forward = forward
            if run:
                run.routes.add(self._route)
                self._explain(run)
            return outputs
        modes.restore()
        if forward.random:
            forward.random.restore()
        try:
            return self._after_failure(error, args, run)
        finally:
            del error  # Its traceback holds this frame.

    def _after_failure(self, error: Exception, args: Sequence[Any], run: runs.Run | None) -> Sequence[Any]:
        """If the fault is the script's, the eager run raises torch's own error."""
        outputs = self._eager([value.clone() if i in self.facts.written else value for i, value in enumerate(args)])
        if not isinstance(error, torch.OutOfMemoryError):
            self.give_up(runs.explain(error))
            self._explain(run)
        if self.facts.written:  # Nothing says which of them the compiled code had written by then.
            raise error
        return outputs

    def _is_trusted(self, compiled: Callable[..., Any], args: Sequence[Any], run: runs.Run | None) -> bool:
        """Whether the compiled code may serve this call."""
        seen, sizes = self._sizes, tuple([getattr(args[i], "shape", args[i]) for i in self.facts.varying])
        if seen is None or sizes in seen:
            return True
        if len(seen) + 1 in CHECKED_SIZES:
            start = time.perf_counter()
            agrees = self._check(compiled, args)
            if run:
                run.seconds_checking += time.perf_counter() - start
            if not agrees:
                return False
        seen.add(sizes)
        if not sizes or len(seen) >= CHECKED_SIZES[-1]:
            self._sizes = None
        return True

    def _check(self, compiled: Callable[..., Any], args: Sequence[Any]) -> bool:
        def candidate(*inputs: Any) -> Sequence[Any]:
            return self._run(compiled, inputs)[0]

        forms, facts = self._forms, self.facts
        try:
            fault = check.fault(forms.reference, candidate, facts, args, self._runs_to_settle)
            if not fault and forms.without_dropout:
                fault = check.fault(*forms.without_dropout, facts, args)
        except check.Inconclusive as error:
            self._inconclusive += 1
            if self._inconclusive >= _MOST_INCONCLUSIVE:
                self.give_up(str(error))
            return False
        if fault:
            self.give_up(fault)
        return not fault

    def for_capture(self, *args: Any) -> Sequence[Any]:
        """A captured call needs no way back, since none of its kernels runs."""
        if self.facts.is_trivial:
            return self._eager(args)
        is_unchecked = self._sizes == set()
        if self._compiled is None or is_unchecked or (self.facts.written and self._writes_to_shared_memory(args)):
            raise runs.Refusal("some of it runs eagerly")
        return self._run(self._compiled, args)[0]

    def _explain(self, run: runs.Run | None) -> None:
        if self._reason and run:
            run.reasons[self._reason] = None

    def _writes_to_shared_memory(self, args: Sequence[Any]) -> bool:
        """The compiled code was made for separate tensors, and Dynamo has no guard for that."""
        written = {private.storage_id(args[i]) for i in self.facts.written}
        others = (private.storage_id(args[i]) for i in self.facts.variables if i not in self.facts.written)
        return len(written) < len(self.facts.written) or not written.isdisjoint(others)

    def _run(self, compiled: Callable[..., Any], args: Sequence[Any]) -> tuple[list[Any], Any, list[Any], list[Any]]:
        """The outputs, their autograd node, the inputs as it got them, and those of either that it has saved."""
        facts, inputs = self.facts, [*args]
        for i in facts.detached:  # Autograd would otherwise run the nodes behind them, and free what those have saved.
            inputs[i] = inputs[i].detach()
        if self._copied_inputs or facts.scattered:
            with torch.enable_grad():  # A segment may start inside a `no_grad` block, and leave it.
                for i in facts.scattered:
                    inputs[i] = inputs[i].clone()
                for batch in self._copied_inputs:
                    for i, copy in zip(batch, buffers.copies_of([inputs[i] for i in batch]), strict=True):
                        inputs[i] = copy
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
                    outputs[i] = buffers.copy_of(outputs[i])
                else:
                    saved.append(outputs[i].detach())
        self._has_run = True
        return outputs, node, inputs, saved

    def _learn(self, node: Any, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """A compiler may save a tensor that eager mode leaves free to change. The script then gets a separate copy."""
        if (saved := private.saved_by_compiled_node(node)) is None or len(node.needs_input_grad) != len(inputs):
            raise runs.Refusal("its result is a view, or does not come straight from the compiled code")
        private.take_over_backward(node, recompute.compiled_backward)
        storages = set(map(private.storage_id, saved))

        def among_them(values: Sequence[Any]) -> list[int]:
            return [
                i for i, t in enumerate(values) if isinstance(t, torch.Tensor) and private.storage_id(t) in storages
            ]

        self._saved_inputs, self._saved_outputs = among_them(inputs), among_them(outputs)
        facts, batches = self.facts, collections.defaultdict(list)
        for i in facts.free_inputs:
            if i in (*self._saved_inputs, *facts.overwritten) and i not in facts.scattered:
                is_dense_weight = i not in facts.variables and inputs[i].is_contiguous()
                batches[(inputs[i].dtype, inputs[i].requires_grad) if is_dense_weight else i].append(i)
        self._copied_inputs = [*batches.values()]
        copied = {*facts.scattered, *itertools.chain(*self._copied_inputs)}
        self._backups = recompute.Backups(facts, inputs, [i for i in facts.backed_up if i not in copied])
