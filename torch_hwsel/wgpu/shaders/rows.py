"""The row engine: several folds along each row of a matrix, and then its new values, in one launch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from hwsel_kernels.runtime import layout

from ..device import tensors
from . import shader
from .folds import Team
from .pointwise import NAMES
from .shader import THREADS, word

WIDEST = 1 << 17  # beyond it one workgroup a row is too few, and its sums too long


class Passes(NamedTuple):
    """Expressions over the inputs `a`, `b`, ..., a number `eps`, and the earlier folds by name."""

    folds: tuple[tuple[str, ...], ...]  # names, "add", "mean" or "max", and a term for each name. Each is one pass.
    result: str
    saved: tuple[str, ...] = ()  # one float32 a row each


class _Form(NamedTuple):
    passes: Passes
    dtypes: tuple[torch.dtype | float, ...]  # of the result, then of each input, or the constant in its place
    team: Team


def _generate(form: _Form, writable: tuple[bool, ...]) -> str:
    """The words: the rows, the width, eps, then each tensor's offset and two strides."""
    passes, (result, *inputs), team = form
    assert isinstance(result, torch.dtype)
    text = shader.sink(0, "out", result, "f") + team.memory(max(len(fold) - 2 for fold in passes.folds))
    text += "".join(shader.sink(1 + n, f"saved{n}", torch.float32, "f") for n in range(len(passes.saved)))
    loads, count = "", 0
    for name, dtype in zip(NAMES, inputs, strict=False):
        if isinstance(dtype, float):
            loads += f"let {name} = {dtype}f;"
            continue
        slot, at, count = 1 + len(passes.saved) + count, 3 + 3 * count, count + 1
        text += shader.source(slot, name, dtype, "f", writable[slot])
        loads += f"let {name} = load_{name}({word(at)} + row * {word(at + 1)} + i * {word(at + 2)});"
    along = f"for (var i = lane; i < end; i += {team.lanes}u)"
    body = f"""let lane = {team.lane}; let row = group * {team.seats}u + {team.seat};
      let end = select(0u, {word(1)}, row < {word(0)}); let eps = bitcast<f32>({word(2)});"""
    for names, fold, *terms in passes.folds:
        join, totals = "add" if fold == "mean" else fold, dict(zip(names.split(), terms, strict=True))
        body += "".join(f"var {name} = {'-inf()' if fold == 'max' else '0.0'};" for name in totals)
        steps = (f"{name} = {shader.JOINS[join][0].format(name, f'({term})')};" for name, term in totals.items())
        body += f"{along} {{ {loads} {''.join(steps)} }} {team.fold([*totals], join)}"
        body += "".join(f"{name} = quotient({name}, f32({word(1)}));" for name in totals if fold == "mean")
    saves = "".join(f"store_saved{n}(row, {code});" for n, code in enumerate(passes.saved))
    body += f"{along} {{ {loads} store_out(row * end + i, {passes.result}); }} if lane == 0u && end > 0u {{ {saves} }}"
    return shader.program(text, body)


def along_rows(
    passes: Passes, dtype: torch.dtype, *inputs: torch.Tensor | float, eps: float = 0.0
) -> Sequence[torch.Tensor]:
    """The contiguous result, then what `passes` saves. The inputs are matrices that broadcast to the first."""
    found = [t for t in inputs if isinstance(t, torch.Tensor)]
    (rows, width), device = found[0].shape, found[0].device
    if not 0 < width <= WIDEST or any(shader.letter(t.dtype) != "f" for t in found):
        raise shader.Unsupported
    outs = [tensors.empty(device, (rows, width), dtype)]
    outs += [tensors.empty(device, (rows, 1), torch.float32) for _ in passes.saved]
    team = Team.on(outs[0], layout.power_of_two(width // 4, 1, THREADS))
    words = [rows, width, shader.scalar_words(eps, "f")[0]]
    for t in found:
        words += (int(t.storage_offset()), *layout.broadcast_strides(t.shape, t.stride(), (rows, width)))
    form = _Form(passes, (dtype, *(t.dtype if isinstance(t, torch.Tensor) else t for t in inputs)), team)
    shader.run(_generate, form, outs, found, words, layout.cdiv(rows, team.seats))
    return outs
