"""Creating, resizing, filling and copying tensors."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from hwsel_kernels.runtime import layout

from ..._torch_private import privateuse
from ..device import tensors
from ..shaders import pointwise, shader
from ..shaders.pointwise import Formula
from .dispatch import COMPOSITES, aten, check_writable, decomposed, kernel, on_cpu

_CONVERSIONS = {
    (torch.float32, torch.float64): Formula("to_double(a)", "f", "r"),
    (torch.float64, torch.float32): Formula("from_double(a)", "r", "f"),
    (torch.complex64, torch.float32): Formula("bitcast<f32>(a.x)", "r", "f"),
    **{
        (dtype, torch.complex64): Formula("Long(bitcast<u32>(a), 0u)", "f", "r")
        for dtype in (*shader.FLOATS, torch.int64, torch.int32, torch.bool)
    },
}
_SIGNED_PARTS = (torch.float32, torch.complex64)
_ORDERS = {torch.channels_last: (1, 3, 2, 0), torch.channels_last_3d: (1, 4, 3, 2, 0)}


def _strides(shape: Sequence[int], memory_format: torch.memory_format | None) -> tuple[int, ...]:
    if memory_format not in _ORDERS:
        return tensors.contiguous_strides(shape)
    if len(shape) != len(_ORDERS[memory_format]):
        raise RuntimeError(f"{memory_format} needs a tensor of rank {len(_ORDERS[memory_format])}, not {len(shape)}")
    return layout.dense_strides(shape, _ORDERS[memory_format])


@kernel(aten.empty.memory_format)
def empty(size: Sequence[int], *, memory_format: Any = None, **options: Any) -> torch.Tensor:
    return empty_strided(size, _strides(size, memory_format), **options)


@kernel(aten.empty_strided.default)
def empty_strided(
    size: Sequence[int], stride: Sequence[int], *, device: Any, dtype: Any = None, **_: Any
) -> torch.Tensor:
    out = tensors.empty(device, size, dtype or torch.get_default_dtype(), stride)
    if privateuse.is_deterministic() and torch.utils.deterministic.fill_uninitialized_memory:  # type: ignore[attr-defined]
        whole = out.as_strided([tensors.span(size, stride)], [1])
        is_inexact = out.is_floating_point() or out.is_complex()
        fill_(whole, math.nan if is_inexact else out.dtype == torch.bool or torch.iinfo(out.dtype).max)
    return out


@kernel(aten.resize_.default, planned=False)
def resize_(x: torch.Tensor, size: Sequence[int], *, memory_format: Any = None) -> torch.Tensor:
    if x.shape == tuple(size) and memory_format is None:
        return x
    if min(size, default=0) < 0:
        raise RuntimeError(f"cannot resize a tensor to {tuple(size)}")
    storage, offset = x.untyped_storage(), int(x.storage_offset())
    if (offset + math.prod(size)) * x.itemsize > storage.nbytes():
        storage = tensors.grown(x, offset + math.prod(size))
    return x.set_(storage, offset, size, _strides(size, memory_format))


def apart_from(target: torch.Tensor, value: Any) -> Any:
    """`value`, copied if writing `target` could change it before it is read."""
    if not isinstance(value, torch.Tensor) or value.is_cpu or tensors.block_of(value) is not tensors.block_of(target):
        return value
    (a, b), (c, d) = (
        (t.data_ptr(), t.data_ptr() + tensors.span(t.shape, t.stride()) * t.itemsize) for t in (target, value)
    )
    same = (a, b, target.shape, target.stride()) == (c, d, value.shape, value.stride())
    return value if same or b <= c or d <= a else value.clone()


def _lazy_bits(tensor: torch.Tensor) -> tuple[bool, bool]:
    return tensor.is_conj(), tensor.is_neg()


def _as_stored(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """`source`, or if it shares `target`'s storage a copy of its bits."""
    if tensors.block_of(source) is not tensors.block_of(target):
        return source
    return pointwise.into(tensors.empty(source.device, source.shape, source.dtype), Formula("a", "r", "r"), source)


def _to_cpu(source: torch.Tensor) -> torch.Tensor:
    if tensors.span(source.shape, source.stride()) > 2 * source.numel() + 4096 and not any(_lazy_bits(source)):
        source = source.contiguous()  # Fetching the gaps would cost more.
    values = tensors.download(source)
    values = values.conj_physical() if source.is_conj() else values
    return -values if source.is_neg() else values


@kernel(aten._copy_from.default)
def copy(source: torch.Tensor, target: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    if target.device.type != "wgpu":
        return target.copy_(_to_cpu(source))
    check_writable(target)
    source = source.expand(target.shape) if source.shape != target.shape else source
    is_lazy = any(_lazy_bits(source) + _lazy_bits(target))
    if is_lazy and (source.device, source.dtype) == (target.device, target.dtype) and source.dtype in _SIGNED_PARTS:
        conjugates, negates = (a != b for a, b in zip(_lazy_bits(source), _lazy_bits(target), strict=True))
        flips = negates << 31 | (negates != conjugates) << 63
        return pointwise.into(target, Formula("a ^ b", "rr", "r"), _as_stored(target, source), flips)
    if source.device != target.device or is_lazy:
        values = _to_cpu(source) if source.device.type == "wgpu" else source.cpu()
        values = values.conj() if target.is_conj() else values
        values = -values if target.is_neg() else values
        directly = target.is_contiguous() and not target.storage_offset() and target.nbytes % 4 == 0
        source = target if directly else tensors.empty(target.device, target.shape, target.dtype)
        tensors.upload(values, source)
        if directly:
            return target
    source = apart_from(target, source)
    if formula := _CONVERSIONS.get((source.dtype, target.dtype)):
        pointwise.into(target, formula, source)
    elif source.dtype != target.dtype:
        if not shader.computes(source.dtype, target.dtype):
            return on_cpu(aten.copy_.default, (target, source), {})
        kind = shader.letter(source.dtype)
        pointwise.into(target, Formula("a", kind, kind), source)
    elif source.itemsize == 16:  # It is copied as two 8-byte words.
        halves = (aten.view_as_real(t.conj() if t.is_conj() else t) for t in (target, source))
        pointwise.into(next(halves), Formula("a", "r", "r"), next(halves))
    else:
        pointwise.into(target, Formula("a", "r", "r"), source)
    return target


@kernel(aten._copy_from_and_resize.default)
def copy_and_resize(source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return target.resize_(source.shape).copy_(source)


@kernel(aten._to_copy.default)
def to_copy(x: torch.Tensor, *, non_blocking: bool = False, pin_memory: Any = None, **options: Any) -> torch.Tensor:
    """torch's own would ask for pinned memory when `non_blocking`."""
    out = torch.empty_like(x, **options)
    return out if out.is_meta or not out.numel() else copy(x, out)


# With this, `module.to()` swaps each parameter's data and keeps the parameter, so ties hold.
COMPOSITES[aten._has_compatible_shallow_copy_type.default] = lambda *pair: (
    {t.device.type for t in pair} <= {"cpu", "wgpu"}
)


@kernel(aten.record_stream.default, planned=False)
def record_stream(x: torch.Tensor, stream: Any) -> None:
    """A device has one queue, so no other can be using the tensor."""


@kernel(aten._local_scalar_dense.default, planned=False)
def item(x: torch.Tensor) -> Any:
    return _to_cpu(x).item()


@kernel(aten.fill_.Scalar, aten.fill_.Tensor)
def fill_(x: torch.Tensor, value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        if value.dim():
            raise shader.Unsupported
        return x.copy_(value)
    if x.itemsize == 16:
        return x.copy_(torch.tensor(value, dtype=x.dtype, device="cpu"))
    # The CPU rounds the number, and refuses one that overflows.
    bits = bytes(torch.full((1,), value, dtype=x.dtype, device="cpu").view(torch.uint8).tolist()) if value else b""
    if not value and isinstance(value, float) and math.copysign(1, value) < 0 and x.is_floating_point():
        bits = bytes(x.itemsize - 1) + b"\x80"
    return pointwise.into(x, Formula("a", "r", "r"), int.from_bytes(bits, "little"))


@kernel(aten._efficientzerotensor.default)
def zeros(size: Sequence[int], **options: Any) -> torch.Tensor:
    """Forward-mode AD asks for these."""
    return fill_(empty(size, **options), 0)


@kernel(aten.zero_.default)
def zero_(x: torch.Tensor) -> torch.Tensor:
    return fill_(x, 0)


@kernel(aten.arange.start_out)
def arange(start: Any, end: Any, step: Any = 1, *, out: torch.Tensor) -> torch.Tensor:
    whole = all(isinstance(n, int) for n in (start, end, step))
    if not (whole and step and (end - start) * step >= 0):  # The CPU works in float64, and knows the errors.
        values = torch.arange(start, end, step, dtype=out.dtype, device="cpu")
        return out.resize_(values.shape).copy_(values)
    out.resize_(len(range(start, end, step)))
    return pointwise.into(out, Formula("long_add(a, long_mul(b, Long(i, 0u)))", "ii", "i"), start, step)


@kernel(aten.arange.default, aten.arange.start, aten.arange.start_step)
def new_arange(*numbers: Any, device: Any, dtype: Any = None, **_: Any) -> torch.Tensor:
    """torch's own would resize an empty tensor, which no plan can repeat."""
    dtype = dtype or (torch.int64 if all(isinstance(n, int) for n in numbers) else torch.get_default_dtype())
    return arange(*([0] if len(numbers) == 1 else []), *numbers, out=tensors.empty(device, (0,), dtype))


@kernel(aten.eye.m_out)
def eye(rows: int, columns: int, *, out: torch.Tensor) -> torch.Tensor:
    """torch's decomposition counts in unsigned types, which have no kernels."""
    if min(rows, columns) < 0:
        raise shader.Unsupported
    out.resize_(rows, columns).zero_().diagonal().fill_(1)
    return out


kernel(aten.eye.out)(lambda side, *, out: eye(side, side, out=out))


@kernel(aten.linspace.out)
def linspace(start: Any, end: Any, steps: int, *, out: torch.Tensor) -> torch.Tensor:
    if not out.is_floating_point() or out.itemsize > 4:  # The CPU rounds integers' ends first, and works in float64.
        raise shader.Unsupported
    values = decomposed(aten.linspace.default, start, end, steps, dtype=out.dtype, device=out.device)
    return out.resize_(values.shape).copy_(values)


@kernel(aten.cat.default)
def cat(parts: Sequence[torch.Tensor], dim: int = 0) -> torch.Tensor:
    if any(part.device != parts[0].device for part in parts):
        raise RuntimeError(f"cat: expected all tensors to be on one device, but found {[str(p.device) for p in parts]}")
    model = torch.cat([torch.empty_like(part, device="meta") for part in parts], dim)
    out, start = tensors.empty(parts[0].device, model.shape, model.dtype, model.stride()), 0
    for part in parts:
        if part.shape != (0,):
            out.narrow(dim, start, part.shape[dim]).copy_(part)
            start += part.shape[dim]
    return out
