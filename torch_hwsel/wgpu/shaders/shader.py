"""The pieces that kernels are generated from: bindings, loads and stores of any dtype, and parameters.

A value in a kernel has one of four types, each known by a letter: `f` a float, `i` an integer,
`b` a bool, and `r` the raw bits of an element.
"""

import functools
import re
import struct
from collections.abc import Callable, Hashable, Sequence
from importlib import resources
from typing import Any

import numpy as np
import torch

from ..device import tensors
from ..driver.launch_record import PARAMETER_WORDS

THREADS = 256
TYPES = {"f": "f32", "i": "Long", "b": "bool", "r": "Long"}
FLOATS = (torch.float32, torch.float16, torch.bfloat16)

# How each dtype's bits become a value of its natural type, and back.
_CODECS = {
    torch.float32: ("f", "bitcast<f32>({}.x)", "Long(bitcast<u32>({}), 0u)"),
    torch.float16: ("f", "unpack2x16float({}.x).x", "Long(to_half({}), 0u)"),
    torch.bfloat16: ("f", "bitcast<f32>({}.x << 16u)", "Long(to_bfloat({}), 0u)"),
    torch.int64: ("i", "{}", "{}"),
    torch.int32: ("i", "long(i32({}.x))", "{}"),
    torch.int16: ("i", "long(i32({}.x << 16u) >> 16u)", "{}"),
    torch.int8: ("i", "long(i32({}.x << 24u) >> 24u)", "{}"),
    torch.uint8: ("i", "{}", "{}"),
    torch.bool: ("b", "({}.x != 0u)", "Long(u32({}), 0u)"),
}
_CASTS = {
    "fi": "float_to_long({})",
    "fb": "(magnitude({}) != 0u)",
    "if": "long_to_float({})",
    "ib": "nonzero({})",
    "bf": "f32({})",
    "bi": "Long(u32({}), 0u)",
}
# How two floats, two integers and two bools become one.
JOINS = {
    "add": ("{} + {}", "long_add({}, {})", "{} || {}"),
    "mul": ("{} * {}", "long_mul({}, {})", "{} && {}"),
    "max": ("larger({}, {})", "long_larger({}, {})", "{} || {}"),
    "min": ("smaller({}, {})", "long_smaller({}, {})", "{} && {}"),
    "log_add_exp": ("log_add_exp({}, {})",),
}
_SUBGROUPS = """, @builtin(subgroup_id) subgroup: u32, @builtin(num_subgroups) subgroups: u32,
  @builtin(subgroup_invocation_id) subgroup_lane: u32"""


class Unsupported(Exception):
    """No kernel takes these arguments. The op goes on to a decomposition, or to the CPU."""


def computes(*dtypes: torch.dtype) -> bool:
    return all(dtype in _CODECS for dtype in dtypes)


def letter(dtype: torch.dtype) -> str:
    if dtype not in _CODECS:
        raise Unsupported
    return _CODECS[dtype][0]


def cast(value: str, have: str, want: str) -> str:
    return value if have == want else _CASTS[have + want].format(value)


def word(number: int) -> str:
    if number >= PARAMETER_WORDS:
        raise Unsupported
    return f"P[{number // 4}].{'xyzw'[number % 4]}"


def named(names: Sequence[str]) -> str:
    """Statements that give the first words these names, as integers."""
    return "".join(f"let {name} = i32({word(i)});" for i, name in enumerate(names))


def scalar(first_word: int, kind: str) -> str:
    """A number that `scalar_words` packed."""
    low = word(first_word)
    return {"f": f"bitcast<f32>({low})", "b": f"({low} != 0u)"}.get(kind, f"Long({low}, {word(first_word + 1)})")


def scalar_words(value: Any, kind: str) -> tuple[int, ...]:
    if isinstance(value, complex):
        raise Unsupported
    if kind == "f":
        if abs(value) > 3.4e38:  # struct refuses to round to infinity.
            with np.errstate(over="ignore"):
                value = np.float32(value)
        return *struct.unpack("I", struct.pack("f", value)), 0
    number = int(bool(value) if kind == "b" else value)
    return number & 0xFFFFFFFF, number >> 32 & 0xFFFFFFFF


def decode(bits: str, dtype: torch.dtype, kind: str) -> str:
    return bits if kind == "r" else cast(_CODECS[dtype][1].format(bits), letter(dtype), kind)


def encode(value: str, dtype: torch.dtype, kind: str) -> str:
    return value if kind == "r" else _CODECS[dtype][2].format(cast(value, kind, letter(dtype)))


def binding(slot: int, name: str, writable: bool, element: str = "u32") -> str:
    access = "read_write" if writable else "read"
    return f"@group(0) @binding({slot + 1}) var<storage, {access}> {name}_words: array<{element}>;\n"


def source(slot: int, name: str, dtype: torch.dtype, kind: str, writable: bool) -> str:
    """A binding, and `load_NAME(at)`."""
    per_word, width = max(4 // dtype.itemsize, 1), 8 * dtype.itemsize
    bits = {8: f"Long({name}_words[2u * at], {name}_words[2u * at + 1u])", 4: f"Long({name}_words[at], 0u)"}.get(
        dtype.itemsize, f"Long(extractBits({name}_words[at / {per_word}u], at % {per_word}u * {width}u, {width}u), 0u)"
    )
    function = f"fn load_{name}(at: u32) -> {TYPES[kind]} {{ return {decode(bits, dtype, kind)}; }}\n"
    return binding(slot, name, writable) + function


def sink(slot: int, name: str, dtype: torch.dtype, kind: str) -> str:
    """A binding, and `store_NAME(at, value)`. Elements that share a word are written atomically."""
    words, per_word, width = f"{name}_words", max(4 // dtype.itemsize, 1), 8 * dtype.itemsize
    if per_word == 1:
        body = (
            f"{words}[2u * at] = bits.x; {words}[2u * at + 1u] = bits.y;" if width == 64 else f"{words}[at] = bits.x;"
        )
    else:
        body = f"""let shift = at % {per_word}u * {width}u;
          atomicAnd(&{words}[at / {per_word}u], ~({2**width - 1}u << shift));
          atomicOr(&{words}[at / {per_word}u], (bits.x & {2**width - 1}u) << shift);"""
    head = f"fn store_{name}(at: u32, value: {TYPES[kind]}) {{ let bits = {encode('value', dtype, kind)};"
    return binding(slot, name, True, "u32" if per_word == 1 else "atomic<u32>") + f"{head} {body} }}\n"


def both_ways(slot: int, name: str, dtype: torch.dtype) -> str:
    """`sink`, and `load_NAME(at)` on the same binding, for floats."""
    bits = (
        f"{name}_words[at]"
        if dtype.itemsize == 4
        else f"extractBits(atomicLoad(&{name}_words[at / 2u]), at % 2u * 16u, 16u)"
    )
    load = f"fn load_{name}(at: u32) -> f32 {{ return {decode(f'Long({bits}, 0u)', dtype, 'f')}; }}\n"
    return sink(slot, name, dtype, "f") + load


def shared_sink(slot: int, name: str, dtype: torch.dtype, kind: str, join: str) -> str:
    """Like `sink`, for when several threads may write one element. One of `JOINS` keeps what each of them brings."""
    words, per_word, width = f"{name}_words", max(4 // dtype.itemsize, 1), 8 * dtype.itemsize
    if join == "once" or (join == "set" and per_word == 1):
        return sink(slot, name, dtype, kind)
    if width == 64:
        if join != "add":
            raise Unsupported
        body = f"""let low = atomicAdd(&{words}[2u * at], value.x);
          atomicAdd(&{words}[2u * at + 1u], value.y + u32(low + value.x < low));"""
    else:
        old = decode(f"Long(extractBits(seen, shift, {width}u), 0u)", dtype, kind)
        new = "value" if join == "set" else JOINS[join]["fib".index(kind)].format(old, "value")
        body = f"""let shift = at % {per_word}u * {width}u;
          var seen = atomicLoad(&{words}[at / {per_word}u]);
          loop {{
            let wanted = insertBits(seen, ({encode(f"({new})", dtype, kind)}).x, shift, {width}u);
            let attempt = atomicCompareExchangeWeak(&{words}[at / {per_word}u], seen, wanted);
            if attempt.exchanged {{ break; }}
            seen = attempt.old_value;
          }}"""
    return binding(slot, name, True, "atomic<u32>") + f"fn store_{name}(at: u32, value: {TYPES[kind]}) {{ {body} }}\n"


def grid(name: str, rows: int, fours: int, copies: int = 1) -> str:
    """Rows of vectors in shared memory.

    wgpu clamps every index that is not a constant, so a flat array would cost three instructions at each access. The
    spare vector keeps threads that go down a column in separate memory banks.
    """
    one = f"array<array<vec4<f32>, {fours + 1}>, {rows}>"
    return f"var<workgroup> {name}: {one if copies == 1 else f'array<{one}, {copies}>'};\n"


def walk(index: str, first_word: int, rank: int, places: Sequence[str]) -> str:
    """Statements that add element `index`'s offset to each of `places`, by the words of `layout.columns`."""
    lines = [f"{{ var rest = {index};"]
    for dim in range(rank):
        size = word(first_word + dim)
        lines.append("{ let step = rest;" if dim == rank - 1 else f"{{ let step = rest % {size}; rest /= {size};")
        lines += [f"{place} += step * {word(first_word + (1 + i) * rank + dim)};" for i, place in enumerate(places)]
        lines.append("}")
    return " ".join(lines) + " }\n"


@functools.cache
def _prelude() -> dict[str, str]:
    files = (resources.files(__package__) / f"{name}.wgsl" for name in ("prelude", "elementary", "special"))
    text = re.sub("//.*", "", "".join(file.read_text() for file in files))
    return {part.partition("(")[0]: f"fn {part}" for part in re.split("(?m)^fn ", text)[1:]}


def program(declarations: str, body: str) -> str:
    """A whole shader. `body` sees `group` and `thread`. Only the prelude's functions in use are compiled."""
    subgroups = _SUBGROUPS if "subgroup_lane" in body else ""
    text = f"""{declarations}
        @compute @workgroup_size({THREADS})
        fn main(@builtin(workgroup_id) place: vec3<u32>, @builtin(num_workgroups) grid: vec3<u32>,
                @builtin(local_invocation_index) thread: u32{subgroups}) {{
          let group = place.y * grid.x + place.x;
          {body}
        }}\n"""
    unused = dict(_prelude())
    while needed := sorted(unused.keys() & re.findall(r"(\w+)\(", text)):
        text += "".join(unused.pop(name) for name in needed)
    header = f"@group(0) @binding(0) var<uniform> P: array<vec4<u32>, {PARAMETER_WORDS // 4}>;"
    return f"alias Long = vec2<u32>;\n{header}\n{text}"


def run(
    generate: Callable[..., str],
    form: Hashable,
    written: Sequence[torch.Tensor],
    read: Sequence[torch.Tensor],
    words: Sequence[int],
    groups: int,
    reports_faults: bool = False,
) -> None:
    """Bind `written`, then `read`, then if asked the device's fault word, and dispatch."""
    blocks = [tensors.block_of(t) for t in (*written, *read)]
    owner, outputs = blocks[0].runtime, blocks[: len(written)]
    if any(block.runtime is not owner for block in blocks):
        raise RuntimeError(f"expected all tensors to be on one device, but found {[str(t.device) for t in read]}")
    writable = tuple([block in outputs for block in blocks])  # One buffer cannot be bound both ways.
    if reports_faults:
        writable += (True,)
    if groups:
        owner.launch(owner.prepare(generate, form, writable, words, groups, reports_faults), blocks)
