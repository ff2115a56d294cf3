"""The pointwise engine: a WGSL formula over tensors of any strides, and numbers."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from hwsel_kernels.runtime import layout

from ..device import tensors
from . import shader
from .shader import THREADS, TYPES, Unsupported, word

NAMES = (*"abcdefgh", *(f"x{number}" for number in range(8, 32)))
# Four elements of each size. Writing them together spares the narrow ones the atomics that a shared word needs.
_FOURS = {1: "u32", 2: "vec2<u32>", 4: "vec4<u32>"}


class Formula(NamedTuple):
    """An expression, or statements, over the inputs `a`, `b`, ... and the element's number `i`.

    `takes` has a type letter for each input, and `gives` the result's. A formula may also read whole
    tensors, through `read0(at)`, `read1(at)`, ..., with the types in `reads`, and use the settings
    `n0`, `n1`, .... With `scatters`, it returns nothing, and calls `write(at, value)` instead.
    """

    code: str
    takes: str
    gives: str
    reads: str = ""
    scatters: str = ""  # "once" if no element is written twice, "set", or one of `shader.JOINS`
    helpers: str = ""  # functions that `code` calls

    def function(self, settings: int = 0, name: str = "formula") -> str:
        inputs = "".join(f", {each}: {TYPES[kind]}" for each, kind in zip(NAMES, self.takes, strict=False))
        inputs += "".join(f", n{i}: i32" for i in range(settings))
        result = "" if self.scatters else f" -> {TYPES[self.gives]}"
        code = self.code if ";" in self.code else f"return {self.code};"
        return f"{self.helpers}fn {name}(i: u32{inputs}){result} {{ {code} }}\n"


class Form(NamedTuple):
    formula: Formula
    dtypes: tuple[torch.dtype | None, ...]  # of the result, then each input; None for a number
    whole: tuple[torch.dtype, ...]
    settings: int
    rank: int
    vectors: tuple[bool, ...] | None  # which tensors move four elements at once, if the result does


def split_inputs(inputs: Sequence[Any], takes: str) -> tuple[list[torch.Tensor], list[int], tuple[Any, ...]]:
    """The device's tensors, the numbers' words, and each input's dtype. A 0-d CPU tensor is a number."""
    found: list[torch.Tensor] = []
    words: list[int] = []
    dtypes: list[torch.dtype | None] = []
    for value, kind in zip(inputs, takes, strict=True):
        if isinstance(value, torch.Tensor) and not value.is_cpu:
            found.append(value)
            dtypes.append(value.dtype)
            continue
        if isinstance(value, torch.Tensor):
            if value.dim():
                raise RuntimeError("expected all tensors to be on one device, but found wgpu and cpu")
            value = value.item()
        words += shader.scalar_words(value, kind)
        dtypes.append(None)
    return found, words, tuple(dtypes)


def check_dtypes(dtypes: Sequence[torch.dtype | None], kinds: str) -> None:
    for dtype, kind in zip(dtypes, kinds, strict=True):
        if dtype is not None and (kind != "r" or dtype.itemsize > 8):
            shader.letter(dtype)


def arguments(dtypes: Sequence[torch.dtype | None], takes: str, first_word: int, load: Any) -> str:
    """The inputs, as the tail of a call to `formula`. `load(name)` reads a tensor's element."""
    values = []
    for name, dtype, kind in zip(NAMES, dtypes, takes, strict=False):
        values.append(load(name) if dtype else shader.scalar(first_word, kind))
        first_word += 0 if dtype else 2
    return "".join(f", {value}" for value in values)


def _unpacked(four: str, lane: int, size: int) -> str:
    held = four if size == 1 else f"{four}[{lane * size // 4}]"
    return held if size == 4 else f"extractBits({held}, {lane * size % 4 * 8}u, {8 * size}u)"


def _packed(lanes: list[str], size: int) -> str:
    placed = [f"(({bits} & {256**size - 1}u) << {lane * size % 4 * 8}u)" for lane, bits in enumerate(lanes)]
    words = (" | ".join(placed[first : first + 4 // size]) for first in range(0, 4, 4 // size))
    return f"{_FOURS[size]}({', '.join(words)})"


def generate(form: Form, writable: tuple[bool, ...]) -> str:
    formula, (result, *inputs) = form.formula, form.dtypes
    assert result is not None
    strided = [("out", result, formula.gives)]
    strided += [(name, dtype, kind) for name, dtype, kind in zip(NAMES, inputs, formula.takes, strict=False) if dtype]
    vectors = dict(zip((name for name, _, _ in strided), form.vectors or [False] * len(strided), strict=True))
    # The words: the count, each tensor's offset, the axes, the settings, the numbers.
    axes = 1 + len(strided) + len(form.whole)
    settings = axes + form.rank * (1 + len(strided))

    text = ""
    for slot, (name, dtype, kind) in enumerate(strided):
        if vectors[name]:
            text += shader.binding(slot, name, writable[slot], _FOURS[dtype.itemsize])
        elif slot:
            text += shader.source(slot, name, dtype, kind, writable[slot])
        elif formula.scatters:
            text += shader.shared_sink(0, name, dtype, kind, formula.scatters)
            text += f"fn write(at: i32, value: {TYPES[kind]}) {{ store_out({word(1)} + u32(at), value); }}\n"
        else:
            text += shader.sink(0, name, dtype, kind)
    for i, (dtype, kind) in enumerate(zip(form.whole, formula.reads, strict=True)):
        slot = len(strided) + i
        text += shader.source(slot, f"whole{i}", dtype, kind, writable[slot])
        text += f"fn read{i}(at: i32) -> {TYPES[kind]} {{ return load_whole{i}({word(1 + slot)} + u32(at)); }}\n"
    if "fault(" in formula.code:
        text += shader.binding(len(writable) - 1, "fault", True) + "fn fault(code: u32) { fault_words[0] = code; }\n"

    def call(lane: int) -> str:
        def load(name: str) -> str:
            slot, (_, dtype, kind) = next(pair for pair in enumerate(strided) if pair[1][0] == name)
            if vectors[name]:
                return shader.decode(f"Long({_unpacked(f'{name}_four', lane, dtype.itemsize)}, 0u)", dtype, kind)
            return f"load_{name}({name}_at + {lane}u * {word(axes + (1 + slot) * form.rank)})"

        values = arguments(inputs, formula.takes, settings + form.settings, load)
        return f"formula(i + {lane}u{values}{''.join(f', i32({word(settings + n)})' for n in range(form.settings))})"

    body = f"let i = (group * {THREADS}u + thread) * {4 if form.vectors else 1}u; if i >= {word(0)} {{ return; }}\n"
    body += "".join(f"var {name}_at = {word(1 + slot)};" for slot, name in enumerate(vectors))
    body += shader.walk("i", axes, form.rank, [f"{name}_at" for name in vectors])
    if form.vectors:
        body += "".join(
            f"let {name}_four = {name}_words[{name}_at / 4u];" for name in vectors if vectors[name] and name != "out"
        )
        lanes = [f"{shader.encode(call(lane), result, formula.gives)}.x" for lane in range(4)]
        body += f"out_words[out_at / 4u] = {_packed(lanes, result.itemsize)};"
    else:
        body += f"{call(0)};" if formula.scatters else f"store_out(out_at, {call(0)});"
    return shader.program(text + formula.function(form.settings), body)


_plans: dict[Hashable, tuple[Form, int, list[int], int]] = {}


def _plan(
    form: Form, shape: Sequence[int], strided: list[torch.Tensor], in_order: bool
) -> tuple[Form, int, list[int], int]:
    formula = form.formula
    check_dtypes(form.dtypes + form.whole, formula.gives + formula.takes + formula.reads)
    steps = [layout.broadcast_strides(t.shape, t.stride(), shape) for t in strided[bool(formula.scatters) :]]
    steps = ([(0,) * len(shape)] if formula.scatters else []) + steps
    order = reversed(range(len(shape))) if in_order else sorted(range(len(shape)), key=steps[0].__getitem__)
    axes = layout.merge(layout.Axis(shape[dim], tuple(s[dim] for s in steps)) for dim in order)
    return along(form, axes, [int(t.storage_offset()) for t in strided])


def along(form: Form, axes: Sequence[layout.Axis], offsets: Sequence[int]) -> tuple[Form, int, list[int], int]:
    """The form for these axes, the count of elements, the axes' words, and the count of workgroups."""
    sizes, *strides = columns = layout.columns(axes, len(offsets))
    vectors = tuple(
        dtype.itemsize in _FOURS and s[0] == 1 and not any(n % 4 for n in (sizes[0], offset, *s[1:]))
        for dtype, offset, s in zip(filter(None, form.dtypes), offsets, strides, strict=True)
    )
    form = form._replace(rank=len(sizes), vectors=vectors if vectors[0] and not form.whole else None)
    count = math.prod(sizes)
    if count >= 2**31:
        raise Unsupported
    return (
        form,
        count,
        [n for column in columns for n in column],
        layout.cdiv(count, THREADS * (4 if form.vectors else 1)),
    )


def into(
    out: torch.Tensor,
    formula: Formula,
    *inputs: Any,
    whole: Sequence[torch.Tensor] = (),
    settings: Sequence[int] = (),
    over: Sequence[int] | None = None,
) -> torch.Tensor:
    """Fill `out`. The inputs broadcast to its shape or, for a formula that scatters, to `over`.

    With `whole` tensors or `settings`, `i` counts in row-major order, and otherwise in memory's.
    """
    found, numbers, dtypes = split_inputs(inputs, formula.takes)
    strided, shape = [out, *found], out.shape if over is None else tuple(over)
    offsets = [int(t.storage_offset()) for t in (*strided, *whole)]
    form = Form(formula, (out.dtype, *dtypes), tuple([t.dtype for t in whole]), len(settings), 0, None)
    key = (form, shape, *[(t.shape, t.stride(), offset % 4) for t, offset in zip(strided, offsets, strict=False)])
    if key not in _plans:
        if len(_plans) > 8192:
            _plans.clear()
        _plans[key] = _plan(form, shape, strided, in_order=bool(whole or settings))
    form, count, axes, groups = _plans[key]
    words = [count, *offsets, *axes, *[n & 0xFFFFFFFF for n in settings], *numbers]
    shader.run(generate, form, [out], [*found, *whole], words, groups, "fault(" in formula.code)
    return out


def broadcast_shape(found: Sequence[torch.Tensor]) -> Sequence[int]:
    shape = found[0].shape
    if all(t.shape == shape for t in found):
        return shape
    try:
        return np.broadcast_shapes(*(t.shape for t in found))  # torch's own imports SymPy, and takes ten times as long.
    except (ValueError, RuntimeError):
        return torch.broadcast_shapes(*(t.shape for t in found))


def new(dtype: torch.dtype, formula: Formula, *inputs: Any) -> torch.Tensor:
    """A new tensor, laid out as torch lays out a pointwise result."""
    found = [t for t in inputs if isinstance(t, torch.Tensor) and not t.is_cpu]
    shape, first = broadcast_shape(found), found[0]
    if all(t.is_contiguous() for t in found):
        strides = first.stride() if first.shape == shape else None
    else:
        strides = layout.pointwise_strides(shape, found)
    return into(tensors.empty(first.device, shape, dtype, strides), formula, *inputs)


def require(fault: int, condition: str, takes: str, *inputs: Any) -> None:
    """Make the next read from the device raise, unless `condition` holds for every element."""
    found = [t for t in inputs if isinstance(t, torch.Tensor)]
    formula = Formula(f"if !({condition}) {{ fault({fault}u); }}", takes, "f", scatters="once")
    into(tensors.empty(found[0].device, (), torch.float32), formula, *inputs, over=broadcast_shape(found))
