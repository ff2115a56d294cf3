"""The reduction engine: fold a pointwise formula's values over some dimensions."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from hwsel_kernels.runtime import layout

from ..device import tensors
from . import pointwise, shader
from .folds import Team
from .pointwise import NAMES, Formula
from .shader import THREADS, TYPES, word

# For each fold, its join, and where it starts for floats and for integers.
_FOLDS = {
    "sum": ("add", "0.0", "Long()"),
    "prod": ("mul", "1.0", "long(1)"),
    "max": ("max", "-inf()", "Long(0u, 0x80000000u)"),
    "min": ("min", "inf()", "Long(0xffffffffu, 0x7fffffffu)"),
}
_MOST_STEPS = 64  # for one thread. Short runs keep sums accurate, and software adapters cut long loops off.


class Form(NamedTuple):
    fold: str
    formula: Formula
    dtypes: tuple[torch.dtype | None, ...]
    kept_rank: int
    folded_rank: int
    team: Team
    finish: str
    run: int  # terms that a thread loads together, so that their waits for memory overlap


def generate(form: Form, writable: tuple[bool, ...]) -> str:
    formula, (result, *inputs), team = form.formula, form.dtypes, form.team
    assert result is not None
    (join, *starts), of_integers, lanes, results = _FOLDS[form.fold], formula.gives == "i", team.lanes, team.seats
    strided = [(name, dtype, k) for name, dtype, k in zip(NAMES, inputs, formula.takes, strict=False) if dtype]
    names = [name for name, _, _ in strided]
    # The words: four counts, each input's offset, the kept axes, the folded axes, the numbers.
    outputs, terms, steps, parts = map(word, range(4))
    kept_axes = 4 + len(names)
    folded_axes = kept_axes + form.kept_rank * (1 + len(names))
    numbers = folded_axes + form.folded_rank * (1 + len(names))
    text = shader.sink(0, "out", result, formula.gives) + formula.function()
    text += "".join(shader.source(slot, *entry, writable[slot]) for slot, entry in enumerate(strided, 1))
    text += team.memory(1, formula.gives)
    values = pointwise.arguments(inputs, formula.takes, numbers, lambda name: f"load_{name}({name}_at)")
    step = "".join(
        f"""{{ let i = min(next + {j * lanes}u, end - 1u);
          {"".join(f"var {name}_at = {name}_start;" for name in names)}
          {shader.walk("i", folded_axes, form.folded_rank, [f"{name}_at" for name in names])}
          total = select(total, {shader.JOINS[join][of_integers].format("total", f"formula(i{values})")},
                         next + {j * lanes}u < end); }}"""
        for j in range(form.run)
    )
    return shader.program(
        text,
        f"""let blocks = ({outputs} + {results - 1}u) / {results}u;
        let part = group / blocks;
        let lane = {team.lane};
        let kept = group % blocks * {results}u + {team.seat};
        let live = kept < {outputs} && part < {parts};
        {"".join(f"var {name}_start = {word(4 + slot)};" for slot, name in enumerate(names))}
        {shader.walk("kept", kept_axes, form.kept_rank, [f"{name}_start" for name in names])}
        var total: {TYPES[formula.gives]} = {starts[of_integers]};
        let end = select(0u, min({terms}, (part + 1u) * {steps} * {lanes}u), live);
        for (var next = part * {steps} * {lanes}u + lane; next < end; next += {form.run * lanes}u) {{ {step} }}
        {team.fold(["total"], join, formula.gives)}
        if live && lane == 0u {{ let a = total; store_out(part * {outputs} + kept, {form.finish}); }}""",
    )


def reduce(
    fold: str,
    dims: Collection[int],
    dtype: torch.dtype,
    formula: Formula,
    *inputs: Any,
    keepdim: bool = True,
    finish: str = "a",
) -> torch.Tensor:
    """A contiguous tensor of `dtype`, with `finish` of each total `a`.

    In `formula`, `i` counts through `dims` in row-major order.
    """
    found, numbers, dtypes = pointwise.split_inputs(inputs, formula.takes)
    pointwise.check_dtypes((dtype, *dtypes), formula.gives + formula.takes)
    shape = pointwise.broadcast_shape(found)
    strides = [layout.broadcast_strides(t.shape, t.stride(), shape) for t in found]
    kept, folded = (
        layout.merge(
            layout.Axis(shape[d], tuple(s[d] for s in strides))
            for d in reversed(range(len(shape)))
            if (d in dims) == side
        )
        for side in (False, True)
    )
    outputs, terms = (math.prod(axis.size for axis in axes) for axes in (kept, folded))
    if terms >= 2**31:
        raise shader.Unsupported
    along_kept = bool(kept) and (not folded or kept[0].strides < folded[0].strides)
    lanes = layout.power_of_two(
        terms // 8, 1, THREADS // layout.power_of_two(outputs, 1, 64) if along_kept else THREADS
    )
    parts = max(1, layout.cdiv(terms, lanes * _MOST_STEPS))
    final = [1 if d in dims else n for d, n in enumerate(shape) if keepdim or d not in dims]
    carried = torch.float32 if formula.gives == "f" else torch.int64
    out = tensors.empty(found[0].device, *((final, dtype) if parts == 1 else ((parts, *final), carried)))

    kept_words, folded_words = (layout.columns(axes, len(found)) for axes in (kept, folded))
    ranks, team = (len(kept_words[0]), len(folded_words[0])), Team.on(out, lanes, along_kept)
    steps = layout.cdiv(terms, lanes * parts)
    run = (
        1 if steps < (_MOST_STEPS // 2 if tensors.block_of(out).runtime.is_software else 3) else 4 if steps <= 16 else 8
    )
    form = Form(fold, formula, (out.dtype, *dtypes), *ranks, team, finish if parts == 1 else "a", run)
    words = [outputs, terms, steps, parts, *(int(t.storage_offset()) for t in found)]
    words += [n for column in (*kept_words, *folded_words) for n in column] + numbers
    shader.run(generate, form, [out], found, words, parts * layout.cdiv(outputs, team.seats))
    if parts == 1:
        return out
    return reduce(fold, [0], dtype, Formula("a", formula.gives, formula.gives), out, keepdim=False, finish=finish)
