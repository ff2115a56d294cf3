"""Fake tensors and symbolic sizes. They take seconds to import, so each function imports its own part."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from .fx import has_fixed_address


def size_hint(size: Any) -> int:
    """A symbolic size's value in the call that is being compiled. Asking adds no guard."""
    return int((size.node.hint or 0) if isinstance(size, torch.SymInt) else size)


def is_constant(size: torch.SymInt) -> bool:
    """A guard has fixed it."""
    return bool(size.node.expr.is_number)


def concrete(value: Any) -> Any:
    """A fake tensor or a size, with the present values for its symbols."""
    if not isinstance(value, torch.Tensor):
        return size_hint(value) if isinstance(value, torch.SymInt) else value
    shape, strides = ([*map(size_hint, numbers)] for numbers in (value.shape, value.stride()))
    with in_mode_of(value):
        return torch.empty_strided(shape, strides, dtype=value.dtype, device=value.device)


@contextlib.contextmanager
def in_mode_of(fake: Any) -> Iterator[None]:
    from torch._dispatch.python import enable_python_dispatcher

    with enable_python_dispatcher(), fake.fake_mode:
        yield


@contextlib.contextmanager
def without_fakes() -> Iterator[None]:
    from torch._subclasses.fake_tensor import unset_fake_temporarily

    with unset_fake_temporarily():
        yield


@contextlib.contextmanager
def on_fakes() -> Iterator[Callable[[Any], Any]]:
    """Inside a backend of Dynamo's: run ops on fake tensors. It gives the function that makes an input fake."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch._dynamo.utils import to_fake_tensor

    mode = torch._guards.TracingContext.get().fake_mode
    assert mode

    def fake(value: Any) -> Any:
        is_real = isinstance(value, torch.Tensor) and not isinstance(value, torch._subclasses.FakeTensor)
        return to_fake_tensor(value, mode) if is_real else value

    with enable_python_dispatcher(), mode:
        yield fake


def expression(size: Any) -> Any:
    """An int, or an expression of sympy's. Comparing two adds no guard."""
    return (int(size.node.expr) if is_constant(size) else size.node.expr) if isinstance(size, torch.SymInt) else size


def evaluate(size: Any, symbols: Mapping[Any, int]) -> int:
    """An `expression`."""
    return size if isinstance(size, int) else symbols[size] if size in symbols else int(size.subs(symbols))


@contextlib.contextmanager
def plain_fakes() -> Iterator[None]:
    """New tensors are fake, with sizes that are numbers. An op that fails on them is not logged."""
    log = logging.getLogger("torch._subclasses.fake_tensor")
    log.addFilter(silence := lambda record: False)
    try:
        with without_fakes(), torch._subclasses.FakeTensorMode():
            yield
    finally:
        log.removeFilter(silence)


def _with_symbols(mode: Any, number: int, value: Any, axes: Sequence[int] | None) -> Any:
    """A fake tensor, or a size. With no `axes`, none of it varies."""
    from torch._dynamo.source import LocalSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic, StatelessSymbolicContext

    source, shapes = LocalSource(f"input_{number}"), mode.shape_env
    if isinstance(value, torch.Tensor):
        kinds = [DimDynamic.DUCK if axis in (axes or ()) else DimDynamic.STATIC for axis in range(value.dim())]
        context: Any = None if axes is None else StatelessSymbolicContext(kinds)
        return mode.from_tensor(value, static_shapes=axes is None, source=source, symbolic_context=context)
    if axes is None:
        return value
    create = shapes.create_unspecified_symbol if value < 2 else shapes.create_symbol
    return shapes.create_symintnode(create(value, source, DimDynamic.DUCK), hint=value, source=source)


@contextlib.contextmanager
def own_symbols(args: Sequence[Any], varying: Mapping[int, Sequence[int]]) -> Iterator[tuple[list[Any], Any]]:
    """What a backend of Dynamo's runs in, with symbols for these axes of some arguments, and for some numbers.

    It gives the backend's inputs. After compiling, the function beside them makes the guard for later arguments.
    """
    from torch._dynamo.utils import maybe_disable_inference_mode, maybe_disable_inference_mode_for_fake_prop
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    def guard() -> Callable[[Sequence[Any]], bool]:
        code = shapes.produce_guards_expression([fakes[i] for i in varying], ignore_static=False)
        return lambda later: not code or bool(shapes.evaluate_guards_expression(code, [later[i] for i in varying]))

    # A tensor's base and its history are no concern of the graph's.
    inputs = [
        each.detach().requires_grad_(each.requires_grad)
        if isinstance(each, torch.Tensor) and not has_fixed_address(each)
        else each
        for each in args
    ]
    mode = torch._subclasses.FakeTensorMode(shape_env=(shapes := ShapeEnv()))
    with maybe_disable_inference_mode(), maybe_disable_inference_mode_for_fake_prop():
        fakes = [_with_symbols(mode, i, each, varying.get(i)) for i, each in enumerate(inputs)]
        with torch._guards.tracing(torch._guards.TracingContext(mode)):
            yield (
                [real if isinstance(real, torch.Tensor) else fake for real, fake in zip(inputs, fakes, strict=True)],
                guard,
            )
