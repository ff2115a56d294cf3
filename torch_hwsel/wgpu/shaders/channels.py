"""The channel engine: several sums over each channel of a tensor, from one read of it.

Tensors are [outer, channels, inner]. A team takes a chunk of one channel, and holds it in registers throughout.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from hwsel_kernels.runtime import layout

from . import shader
from .folds import Team
from .pointwise import NAMES
from .shader import THREADS, word

_MOST_HELD = 16  # elements of each tensor, by a thread
CHUNK = THREADS * _MOST_HELD


class Sums(NamedTuple):
    """Expressions over the inputs `a`, `b`, ..., the numbers `n0`, `n1`, ..., and the earlier sums by name.

    `count` is the chunk's length, `i` an element's place in it, and `first` its first `a` if that is finite, or else 0.
    """

    passes: tuple[tuple[str, ...], ...]  # names, and a term for each. Those of one pass share their barriers.
    results: tuple[str, ...]  # They see only the inputs that have one value a channel.


class _Form(NamedTuple):
    sums: Sums
    results: tuple[torch.dtype, ...]
    inputs: tuple[tuple[torch.dtype, bool], ...]  # with whether it has one value a channel
    numbers: int
    held: int
    team: Team


def _generate(form: _Form, writable: tuple[bool, ...]) -> str:
    """The words: four counts, each result's offset and stride, each input's offset and strides, then the numbers."""
    (passes, expressions), team, held = form.sums, form.team, range(form.held)
    teams, chunks, length, inner = map(word, range(4))
    text, at = team.memory(max(len(each) - 1 for each in passes)), 4
    stores = loads = ""
    for slot, (dtype, expression) in enumerate(zip(form.results, expressions, strict=True)):
        text += shader.sink(slot, f"out{slot}", dtype, "f")
        stores += f"store_out{slot}({word(at)} + channel * {word(at + 1)} + chunk, {expression});"
        at += 2
    elements = [name for name, (_, is_shared) in zip(NAMES, form.inputs, strict=False) if not is_shared]
    for slot, (name, (dtype, is_shared)) in enumerate(zip(NAMES, form.inputs, strict=False), len(form.results)):
        text += shader.source(slot, name, dtype, "f", writable[slot])
        start = f"{word(at)} + channel * {word(at + 2)}"
        text += f"""fn {name}_of(channel: u32, place: u32) -> f32 {{
          return load_{name}({start} + place / {inner} * {word(at + 1)} + place % {inner} * {word(at + 3)}); }}\n"""
        if is_shared:
            loads += f"let {name} = load_{name}({start});"
        else:
            loads += "".join(f"let {name}{j} = {name}_of(channel, start + min(i{j}, size - 1u));" for j in held)
        at += 4
    body = f"""let seat = group * {team.seats}u + {team.seat}; let own = min(seat, {teams} - 1u);
      let channel = own / {chunks}; let chunk = own % {chunks}; let start = chunk * {CHUNK}u;
      let size = min({length} - start, {CHUNK}u); let count = f32(size);
      {"".join(f"let i{j} = {team.lane} + {j * team.lanes}u;" for j in held)} {loads}
      {"".join(f"let n{n} = bitcast<f32>({word(at + n)});" for n in range(form.numbers))}
      let opening = a_of(channel, start); let first = select(0.0, opening, is_finite(opening));"""
    for names, *terms in passes:
        totals = dict(zip(names.split(), terms, strict=True))
        body += "".join(f"var {name} = 0.0;" for name in totals)
        for j in held:
            body += f"{{ let i = f32(i{j}); {''.join(f'let {name} = {name}{j};' for name in elements)}"
            body += "".join(f"{name} += select(0.0, {term}, i{j} < size);" for name, term in totals.items()) + "}\n"
        body += team.fold([*totals], "add")
    return shader.program(text, f"{body} if {team.lane} == 0u && seat < {teams} {{ {stores} }}")


def chunks(x: torch.Tensor) -> int:
    return layout.cdiv(x.shape[0] * x.shape[2], CHUNK)


def suits(*inputs: torch.Tensor) -> bool:
    """Whether neighbouring threads would read neighbouring elements, and a second launch could join the chunks."""
    x = inputs[0]
    is_long = x.dim() > 2 and x.numel() >= 8 * x.shape[0] * x.shape[1] > 0
    return is_long and x.numel() <= x.shape[1] * CHUNK**2 and all(t.is_contiguous() for t in inputs)


def add_up(sums: Sums, results: Sequence[torch.Tensor], *inputs: torch.Tensor, numbers: Sequence[float] = ()) -> None:
    """An input may also be a vector, with a value for each channel. Results are [channels, chunks], or vectors."""
    outer, count, inner = inputs[0].shape
    length = min(outer * inner, CHUNK)
    team = Team.on(inputs[0], layout.power_of_two(length // 4, 1, THREADS))
    held = layout.power_of_two(layout.cdiv(length, team.lanes))
    words = [teams := count * chunks(inputs[0]), chunks(inputs[0]), outer * inner, inner]
    for t in results:
        words += int(t.storage_offset()), t.stride(0)
    for t in inputs:
        words += int(t.storage_offset()), *((0, t.stride(0), 0) if t.dim() == 1 else t.stride())
    words += [shader.scalar_words(number, "f")[0] for number in numbers]
    described = tuple((t.dtype, t.dim() == 1) for t in inputs)
    form = _Form(sums, tuple(t.dtype for t in results), described, len(numbers), held, team)
    shader.run(_generate, form, results, inputs, words, layout.cdiv(teams, team.seats))
