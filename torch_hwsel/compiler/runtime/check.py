"""Compiled code is compared with torch's own ops, on a real call's inputs, before it serves one.

Every run here has copies of the inputs that it might change, leaves of its own for autograd, and the same random
numbers, which are given back afterwards. So the script sees nothing of it.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch

from ... import _torch_private as private
from .. import active_call
from ..partition.eager_graphs import EagerGraphs, Function
from ..partition.metadata import GraphMetadata
from ..reasons import Cause, Unsupported, summary
from ..state import other_threads, random_state
from ..state.modes import Modes
from ..state.random_state import RandomState, drawing_from
from . import comparison, rounding
from .comparison import Expectation, Results, Summary
from .copies import Copy, without_repeats

# Coarse rounding is several times the real one already. A repeated run has only the real one, so it needs more room.
_MARGIN, _MARGIN_OF_REPEATS = 3, 8
_FACTORS = (1.3, 0.7)  # A gradient times one of these is rounded differently all the way through a backward pass.
CHECKED_SIZES = (1, 2, 3, 4, 8, 16, 32)  # Code for any size is checked on the first that comes, the second, and so on.
_MOST_INCONCLUSIVE = 3

count = 0  # of checks, in the whole process


class Inconclusive(Unsupported):
    """The call cannot show whether the code is right, since eager mode fails on it too or memory has run out."""

    def __init__(self, error: Exception) -> None:
        cause = Cause.MEMORY if isinstance(error, torch.OutOfMemoryError) else Cause.UNSUPPORTED_OP
        super().__init__(cause, f"it could not be checked: {summary(error)}")


@contextlib.contextmanager
def isolated(random: RandomState | None) -> Iterator[None]:
    """One run. The generators and the modes are as before when it ends."""
    modes, caches_casts = Modes.current(), torch.is_autocast_cache_enabled()
    try:
        torch.set_autocast_cache_enabled(False)  # It would keep each run's casts until the script's block ends.
        with drawing_from(random), torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        torch.set_autocast_cache_enabled(caches_casts)
        modes.restore()


def gradient_for(result: torch.Tensor) -> torch.Tensor:
    """Random, since ones would cancel in a softmax or a norm. It is small enough for a long sum to fit in float16."""
    generator = torch.Generator(result.device).manual_seed(0)
    size = max(result.numel(), 1) ** -0.25
    gradient = torch.randn(result.shape, dtype=result.dtype, device=result.device, generator=generator)
    return gradient.mul_(size) if result.numel() > 1 else gradient.fill_(1.25)


def forward_results(
    meta: GraphMetadata, inputs: Sequence[Any], outputs: Sequence[Any], watched: Sequence[int]
) -> dict[str, Any]:
    """Of the inputs, it has the values of the `watched` ones."""
    given = {meta.inputs.names[i]: inputs[i] for i in meta.inputs.tensors}
    made = {f"output {i + 1} of {len(outputs)}": value for i, value in enumerate(outputs)}
    results = {"the number of outputs": len(outputs), **made}
    results |= {f"{meta.inputs.names[i]} after the call": inputs[i].detach() for i in watched}
    results |= comparison.sharing(given | made, {})
    if meta.is_random:
        results["the generator's state"] = RandomState(meta.devices).fingerprint()
    return results


def gradient_results(meta: GraphMetadata, gradients: dict[int, torch.Tensor | None]) -> dict[str, Any]:
    return {f"the gradient of {meta.inputs.names[i]}": gradient for i, gradient in gradients.items()}


def _run(function: Function, meta: GraphMetadata, args: Sequence[Any], mode: Any = None, factor: float = 1) -> Results:
    inputs, copied = [*args], sorted({*meta.inputs.variables, *meta.inputs.mutated})
    for i in meta.inputs.tensors:
        inputs[i] = Copy.apply(args[i].detach()) if i in copied else args[i].detach()
        if isinstance(mode, rounding.Coarse) and i in copied:
            mode.round(inputs[i])
        inputs[i].requires_grad_(args[i].requires_grad)
    wanted = [i for i in meta.inputs.tensors if args[i].requires_grad]
    with isolated(random_state.of(meta)), mode or contextlib.nullcontext():
        outputs, gradients = active_call.during(None, function, *inputs), {}  # The report counts none of this.
        if meta.result is not None and outputs[meta.result].requires_grad:
            gradient = gradient_for(result := outputs[meta.result])
            with Modes.current().without_autocast().restored():
                found = torch.autograd.grad(
                    result, [inputs[i] for i in wanted], gradient.mul_(factor), allow_unused=True
                )
            scaled = [each if each is None or factor == 1 else each / factor for each in found]
            gradients = gradient_results(meta, dict(zip(wanted, scaled, strict=True)))
        results = forward_results(meta, inputs, outputs, copied)
    given = {meta.inputs.names[i]: inputs[i] for i in meta.inputs.tensors}
    return results | gradients | comparison.sharing(given, gradients)


@functools.cache
def load_kernels(device: torch.device) -> None:
    """CUDA loads each of torch's kernels at its first use. This is for when the compilers are busy in any case."""
    for dtype in (torch.float32, torch.bfloat16):
        sample = gradient_for(torch.empty(1 << 17, dtype=dtype, device=device))
        expected = Expectation({"sample": sample}, _MARGIN)
        rounding.Coarse(0).round(sample)
        expected.allow({"sample": sample})


def _report_errors(device: torch.device) -> None:
    """A GPU reports an op's error at the next read."""
    torch.zeros((), device=device).item()


def compare(
    reference: Function, candidate: Function, meta: GraphMetadata, args: Sequence[Any], warm_ups: int = 0
) -> None:
    """Raise unless they agree. The reference must run op by op."""
    global count
    count += 1
    with other_threads.held_back_if(meta.is_random):
        try:
            expected = Expectation(_run(reference, meta, args), _MARGIN)
            _report_errors(meta.device)
        except Exception as error:
            raise Inconclusive(error) from None
        try:
            for _ in range(warm_ups):
                _run(candidate, meta, args)
            found = expected.summary(_run(candidate, meta, args))
            difference = expected.mismatch(found) or _beyond_rounding(expected, found, reference, meta, args)
        except torch.OutOfMemoryError as error:
            raise Inconclusive(error) from None
    if difference:
        raise Unsupported(Cause.MISMATCH, f"its compiled code disagrees with eager mode: {difference}")


class Checks:
    """Which of one partition's calls are checked."""

    def __init__(self, graphs: EagerGraphs, meta: GraphMetadata) -> None:
        self._graphs, self._meta = graphs, meta
        self._sizes: set[Hashable] = set()  # those that the code has served
        self._inconclusive = 0
        self.have_passed = self.are_done = False

    def _sizes_of(self, args: Sequence[Any]) -> Hashable:
        return tuple([getattr(args[i], "shape", args[i]) for i in self._meta.inputs.varying])

    def is_due(self, args: Sequence[Any]) -> bool:
        """Ask for each call until the checks are done."""
        sizes = self._sizes_of(args)
        if sizes not in self._sizes and len(self._sizes) + 1 in CHECKED_SIZES:
            _report_errors(self._meta.device)  # An earlier op's are the script's.
            return True
        self._sizes.add(sizes)
        return False

    def run(self, code: Function, args: Sequence[Any], warm_up_runs: int) -> None:
        """Raise unless the code may serve this call."""
        graphs, meta = self._graphs, self._meta
        try:
            compare(graphs.reference, code, meta, args, warm_up_runs)
            if graphs.without_dropout:
                compare(*graphs.without_dropout, meta, args)
        except Inconclusive as error:
            self._inconclusive += 1
            if self._inconclusive >= _MOST_INCONCLUSIVE:
                raise Unsupported(*error.reason[:2]) from None
            raise
        self._sizes.add(self._sizes_of(args))
        self.have_passed, self.are_done = True, not meta.inputs.varying or len(self._sizes) >= CHECKED_SIZES[-1]


def watch_weights(node: Any, meta: GraphMetadata, args: Sequence[Any], on_change: Callable[[], Any]) -> None:
    """Autograd cannot see a change through `.data`. Compiled code recomputes from weights, so it would differ."""
    others = *meta.inputs.variables, *meta.inputs.mutated
    weights = [args[i].detach() for i in meta.inputs.tensors if i not in others and args[i].is_floating_point()]
    if not (weights := [weight for weight in weights if weight.device == meta.device]):
        return

    def sums() -> torch.Tensor:
        return torch.stack([weight.sum(dtype=torch.float32) for weight in weights]).nan_to_num()

    versions, before = private.versions(weights), sums()

    @private.hidden_from_dynamo
    def before_backward(gradients: Any) -> None:
        handle.remove()
        changes = zip((sums() != before).tolist(), versions, private.versions(weights), strict=True)
        if any(differs and was == now for differs, was, now in changes):
            on_change()

    handle = node.register_prehook(before_backward)


def _beyond_rounding(
    expected: Expectation, found: Summary, reference: Function, meta: GraphMetadata, args: Sequence[Any]
) -> str | None:
    for mode in rounding.other_roundings(meta.device):
        if not expected.excess(found):
            return None
        with contextlib.suppress(torch.linalg.LinAlgError):  # Rounding can make a matrix singular.
            expected.allow(_run(reference, meta, args, mode))
    return expected.excess(found)


def expectation(function: Function, meta: GraphMetadata, args: Sequence[Any]) -> Expectation:
    """What the same kernels should give another time. Some of them add up in an order that varies."""
    expected = Expectation(_run(function, meta, args), _MARGIN_OF_REPEATS)
    for factor in _FACTORS:
        expected.allow(_run(function, meta, args, factor=factor))
    expected.move_to_host()
    return expected


@contextlib.contextmanager
def undoing_writes(mutated: Iterable[int], args: Sequence[Any], random: RandomState | None) -> Iterator[None]:
    """For a run that cannot be given copies. Autograd sees no change."""
    with torch.no_grad():
        old = {i: without_repeats(args[i]).clone() for i in mutated}
    try:
        with isolated(random):
            yield
    finally:
        for i, value in old.items():
            without_repeats(args[i].data).copy_(value)
