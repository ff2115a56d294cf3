"""Compiled code is compared with torch's own ops, on a real call's inputs, before it serves one.

Every run here has copies of the inputs that it might change, leaves of its own for autograd, and the same random
numbers, which are given back afterwards. So the script sees nothing of it.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from . import comparison, other_threads, rounding, runs
from .analysis import Facts
from .buffers import Copy, without_repeats
from .comparison import Expectation, Results, Summary
from .forms import Function
from .modes import Modes
from .random_state import RandomState, drawing_from

# Coarse rounding is several times the real one already. A repeated run has only the real one, so it needs more room.
_MARGIN, _MARGIN_OF_REPEATS = 3, 8
_FACTORS = (1.3, 0.7)  # A gradient times one of these is rounded differently all the way through a backward pass.

count = 0  # of checks, in the whole process


class Inconclusive(Exception):
    """The call cannot show whether the code is right, since eager mode fails on it too or memory has run out."""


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
    facts: Facts, inputs: Sequence[Any], outputs: Sequence[Any], watched: Sequence[int]
) -> dict[str, Any]:
    """Of the inputs, it has the values of the `watched` ones."""
    given = {facts.names[i]: inputs[i] for i in facts.tensors}
    made = {f"output {i + 1} of {len(outputs)}": value for i, value in enumerate(outputs)}
    results = {"the number of outputs": len(outputs), **made}
    results |= {f"{facts.names[i]} after the call": inputs[i].detach() for i in watched}
    results |= comparison.sharing(given | made, {})
    if facts.is_random:
        results["the generator's state"] = RandomState(facts.devices).fingerprint()
    return results


def gradient_results(facts: Facts, gradients: dict[int, torch.Tensor | None]) -> dict[str, Any]:
    return {f"the gradient of {facts.names[i]}": gradient for i, gradient in gradients.items()}


def _run(function: Function, facts: Facts, args: Sequence[Any], mode: Any = None, factor: float = 1) -> Results:
    inputs, copied = [*args], sorted({*facts.variables, *facts.written})
    for i in facts.tensors:
        inputs[i] = Copy.apply(args[i].detach()) if i in copied else args[i].detach()
        if isinstance(mode, rounding.Coarse) and i in copied:
            mode.round(inputs[i])
        inputs[i].requires_grad_(args[i].requires_grad)
    wanted = [i for i in facts.tensors if args[i].requires_grad]
    with isolated(RandomState(facts.devices) if facts.is_random else None), mode or contextlib.nullcontext():
        outputs, gradients = function(*inputs), {}
        if facts.result is not None and outputs[facts.result].requires_grad:
            gradient = gradient_for(result := outputs[facts.result])
            with Modes.current().without_autocast().restored():
                found = torch.autograd.grad(
                    result, [inputs[i] for i in wanted], gradient.mul_(factor), allow_unused=True
                )
            scaled = [each if each is None or factor == 1 else each / factor for each in found]
            gradients = gradient_results(facts, dict(zip(wanted, scaled, strict=True)))
        results = forward_results(facts, inputs, outputs, copied)
    given = {facts.names[i]: inputs[i] for i in facts.tensors}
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


def fault(
    reference: Function, candidate: Function, facts: Facts, args: Sequence[Any], runs_to_settle: int = 0
) -> str | None:
    """What is wrong with the candidate, in words for the report. The reference must run op by op."""
    global count
    count += 1
    _report_errors(facts.device)  # An earlier op's are the script's.
    with other_threads.held_back_if(facts.is_random):
        try:
            expected = Expectation(_run(reference, facts, args), _MARGIN)
            _report_errors(facts.device)
        except Exception as error:
            raise Inconclusive(runs.explain(error, "checking")) from None
        try:
            for _ in range(runs_to_settle):
                _run(candidate, facts, args)
            found = expected.summary(_run(candidate, facts, args))
            difference = expected.mismatch(found) or _beyond_rounding(expected, found, reference, facts, args)
        except torch.OutOfMemoryError as error:
            raise Inconclusive(runs.explain(error, "checking")) from None
        except Exception as error:
            return runs.explain(error)
    return difference and f"its compiled code disagrees with eager mode: {difference}"


def _beyond_rounding(
    expected: Expectation, found: Summary, reference: Function, facts: Facts, args: Sequence[Any]
) -> str | None:
    for mode in rounding.other_roundings(facts.device):
        if not expected.excess(found):
            return None
        with contextlib.suppress(torch.linalg.LinAlgError):  # Rounding can make a matrix singular.
            expected.allow(_run(reference, facts, args, mode))
    return expected.excess(found)


def expectation(function: Function, facts: Facts, args: Sequence[Any]) -> Expectation:
    """What the same kernels should give another time. Some of them add up in an order that varies."""
    expected = Expectation(_run(function, facts, args), _MARGIN_OF_REPEATS)
    for factor in _FACTORS:
        expected.allow(_run(function, facts, args, factor=factor))
    expected.move_to_host()
    return expected


@contextlib.contextmanager
def undoing_writes(written: Iterable[int], args: Sequence[Any], random: RandomState | None) -> Iterator[None]:
    """For a run that cannot be given copies. Autograd sees no change."""
    with torch.no_grad():
        old = {i: without_repeats(args[i]).clone() for i in written}
    try:
        with isolated(random):
            yield
    finally:
        for i, value in old.items():
            without_repeats(args[i].data).copy_(value)
