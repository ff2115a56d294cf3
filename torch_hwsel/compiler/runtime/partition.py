"""One partition as it runs: in compiled code once that is ready and checked, and otherwise eagerly.

Its kernels compile in the background, while Dynamo goes on to the next graph. So the call that traces it still runs it
eagerly, however far the compilers have got, and waits for all of them at its own end. The next call checks it.
"""

import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ... import _torch_private as private
from .. import active_call
from ..active_call import ActiveCall
from ..history import EAGER
from ..partition.analysis import ALIASED
from ..partition.eager_graphs import EagerGraphs
from ..partition.metadata import GraphMetadata
from ..passes import precompile
from ..reasons import EAGER_PART, NOT_REPLAYED, Cause, Reason, Unsupported, absorb
from ..state import other_threads
from ..state.modes import Modes
from . import check, recompute
from .compiled_code import CompiledCode
from .copies import Copy

_COMPILING = Reason(Cause.WARM_UP, "its kernels were still compiling", effect=EAGER_PART)
_DATA = Reason(Cause.MUTATION, "the script changes its weights through `.data` between the forward and the backward")
_finishing = threading.Lock()


class Partition:
    def __init__(self, graphs: EagerGraphs, meta: GraphMetadata, place: str) -> None:
        self._graphs, self.meta, self.place = graphs, meta, place
        self.code: CompiledCode | None = None
        self._waits: Sequence[Callable[[], None]] | None = None  # for its kernels. None once they are ready.
        self.reason: Reason | None = None  # why it is no faster
        self._checks = check.Checks(graphs, meta)

    def use(self, code: CompiledCode, waits: Sequence[Callable[[], None]]) -> None:
        self.code, self._waits = code, waits

    def give_up(self, reason: Reason) -> None:
        self.code, self.reason = None, reason.at(EAGER_PART, self.place)

    def not_replayed_because(self, reason: Reason) -> None:
        if self.code:
            self.reason = reason.at(NOT_REPLAYED, self.place)

    def wait_for_kernels(self) -> None:
        if self.meta.device.type == "cuda":
            check.load_kernels(self.meta.device)
        with _finishing:
            try:
                for wait in self._waits or ():
                    wait()
            except Exception as error:
                self.give_up(absorb(error))
            precompile.finish()
            self._waits = None

    def __call__(self, *args: Any) -> Sequence[Any]:
        call, meta = active_call.current(), self.meta
        if self._waits is not None:
            if call:
                return self._while_compiling(args, call)
            self.wait_for_kernels()  # Under `torch.compile`, no call of ours ends later.
        if not (code := self.code):
            return self._eager(args, call, self.reason)
        if meta.inputs.mutated and self._writes_to_shared_memory(args):
            return self._eager(args, call, ALIASED.at(EAGER_PART, self.place))
        if not self._checks.are_done and (reason := self._distrust(code, args, call)):
            return self._eager(args, call, reason.at(EAGER_PART, self.place))
        # A repeated forward must draw what this one does.
        with other_threads.held_back_if(meta.is_random and meta.result is not None):
            return self._serve(code, args, call)

    def for_capture(self, *args: Any) -> Sequence[Any]:
        """A captured call needs no way back, since none of its kernels runs."""
        if self.meta.is_trivial:
            return self._eager(args)
        if not (self.code and self._checks.have_passed) or self._writes_to_shared_memory(args):
            raise Unsupported((self.reason or ALIASED).cause, "some of it runs eagerly")
        return self.code(*args)

    def _eager(self, args: Sequence[Any], call: ActiveCall | None = None, why: Reason | None = None) -> Sequence[Any]:
        """Later partitions, and Dynamo's guards on the next graph, expect the strides that were traced."""
        if self.meta.is_trivial:
            return self._graphs.rewritten(*args)
        if call:
            call.work[EAGER, why] += self.meta.ops
            if why and self.meta.has_hidden_effects:  # Another package's op may be a loop of many of torch's.
                call.python[id(self._graphs.original.__code__)] = why
        outputs = [*self._graphs.original(*args)]
        for i, layout in self.meta.unaliased_outputs.items():
            if layout and outputs[i].stride() != (strides := layout.strides_for(outputs[i])):
                with torch.enable_grad():
                    outputs[i] = outputs[i].new_empty_strided(outputs[i].shape, strides).copy_(outputs[i])
        return outputs

    def _while_compiling(self, args: Sequence[Any], call: ActiveCall) -> Sequence[Any]:
        """Dynamo also guards the next graph by the bases of these outputs, and compiled ones have none."""
        call.compiling[self] = None
        outputs, give_up = [*self._eager(args, call, _COMPILING)], weakref.WeakMethod(self.give_up)
        for i in self.meta.unaliased_outputs:
            if private.is_view(outputs[i]):
                outputs[i] = Copy.apply(outputs[i])
        if self.meta.result is not None and (node := outputs[self.meta.result].grad_fn):
            check.watch_weights(node, self.meta, args, lambda: (method := give_up()) and method(_DATA))
        return outputs

    def _distrust(self, code: CompiledCode, args: Sequence[Any], call: ActiveCall | None) -> Reason | None:
        """Why the code may not serve this call."""
        if not self._checks.is_due(args):
            return None
        start = time.perf_counter()
        try:
            self._checks.run(code, args, code.warm_up_runs)
        except check.Inconclusive as error:
            return error.reason
        except Exception as error:
            self.give_up(reason := absorb(error))
            return reason
        finally:
            if call:
                call.seconds_checking += time.perf_counter() - start
        return None

    def _serve(self, code: CompiledCode, args: Sequence[Any], call: ActiveCall | None) -> Sequence[Any]:
        modes = Modes.current()
        forward = recompute.Forward(self._graphs.rewritten, self.meta, modes, args, call)
        try:
            outputs, node, inputs, saved = code.run(args)
        except Exception as caught:
            error = caught
        else:
            if node:
                forward.keep(inputs, saved, code.backups, code.backups.joined(inputs))
                node.set_materialize_grads(False)
                node.hwsel_forward = forward
            if call:
                call.work[code.route, self.reason or call.not_replayed] += self.meta.ops
            return outputs
        modes.restore()
        if forward.random:
            forward.random.restore()
        try:
            return self._after_failure(error, args, call)
        finally:
            del error  # Its traceback holds this frame.

    def _after_failure(self, error: Exception, args: Sequence[Any], call: ActiveCall | None) -> Sequence[Any]:
        """If the fault is the script's, the eager run raises torch's own error."""
        mutated = self.meta.inputs.mutated
        outputs = self._eager([value.clone() if i in mutated else value for i, value in enumerate(args)])
        if (reason := absorb(error, "its compiled code")).cause is not Cause.MEMORY:
            self.give_up(reason)
        if call:
            call.work[EAGER, reason.at(EAGER_PART, self.place)] += self.meta.ops
        if mutated:  # Nothing says which of them the compiled code had written by then.
            raise error
        return outputs

    def _writes_to_shared_memory(self, args: Sequence[Any]) -> bool:
        """The compiled code was made for separate tensors, and Dynamo has no guard for that."""
        inputs = self.meta.inputs
        mutated = {private.storage_id(args[i]) for i in inputs.mutated}
        others = (private.storage_id(args[i]) for i in inputs.variables if i not in inputs.mutated)
        return len(mutated) < len(inputs.mutated) or not mutated.isdisjoint(others)
