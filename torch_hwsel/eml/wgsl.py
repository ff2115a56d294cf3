"""EML forests in WGSL. A thread walks one tree over every `lanes`-th row, and keeps sums of its own."""

import functools

import torch

from hwsel_kernels.runtime import layout

from ..wgpu.shaders import pointwise
from ..wgpu.shaders.pointwise import Formula
from . import terms
from .program import MOST_DEPTH, Compiled

_MOST_STEPS = 16384  # instructions that a thread walks in one dispatch: software adapters cut long loops off


@functools.cache
def _formula(against_y: bool, tape: int) -> Formula:
    """Reads the instructions, the starts, the variables' terms followed by y, the constants' terms, and grad."""
    decode = "let left = i32(read0(4 * at).x); let right = i32(read0(4 * at + 1).x);"
    decode += "let flags = read0(4 * at + 2).x; let save = i32(read0(4 * at + 3).x);"
    finish = "errors += value * value;" if against_y else "write(tree * rows + row, value);"
    if tape:
        finish = f"""var flow = {"value * read4(tree) * 2.0 / f32(rows)" if against_y else "read4(tree * rows + row)"};
          for (var at = end - 1; at >= first; at--) {{
            {decode}
            if save >= 0 {{ flow = slots[save]; }}
            flow = select(flow * tape[at - first], 0.0, magnitude(tape[at - first]) == 0u);
            if (flags & 3u) == 3u {{ slots[left] = flow; }}
            if (flags & 3u) == 0u {{ write(left * lanes + lane, flow); }}
            if (flags & 12u) == 0u && right < n5 {{ write(right * lanes + lane, flow); }}
          }}"""
    code = f"""let rows = n0; let lanes = n1; let tree = i32(i) / lanes; let lane = i32(i) % lanes;
      let first = i32(read1(tree).x); let end = i32(read1(tree + 1).x);
      var slots: array<f32, {MOST_DEPTH}>; var tape: array<f32, {max(tape, 1)}>; var errors = 0.0;
      for (var row = n2 + lane; row < n3; row += lanes) {{
        var value = 0.0;
        for (var at = first; at < end; at++) {{
          {decode}
          var a = value; var b = value; var slope = 1.0;
          switch flags & 3u {{
            case 0u: {{ a = read3(left); }} case 1u: {{ a = read2(left * rows + row); }} case 3u: {{ a = slots[left]; }}
            default: {{}}
          }}
          switch (flags >> 2u) & 3u {{
            case 0u: {{ b = read3(right); }} case 1u: {{ b = read2(right * rows + row); }} default: {{}}
          }}
          let v = a - b;
          value = v;
          if flags >> 4u == 0u {{
            value = exponential(smaller(larger(v, -50.0), 50.0)); slope = select(0.0, value, at_most(abs(v), 50.0));
          }} else if flags >> 4u == 1u {{
            value = logarithm(larger(v, 1e-12)); slope = select(0.0, -1.0 / v, at_most(1e-12, v));
          }}
          {"tape[at - first] = slope;" if tape else ""}
          if save >= 0 {{ slots[save] = value; }}
        }}
        {"value -= read2(n4 * rows + row);" if against_y else ""}
        {finish}
      }}
      {"write(i32(i), errors);" if against_y and not tape else ""}"""
    return Formula(code, "", "f", "iiff" + ("f" if tape else ""), "add" if against_y or tape else "set")


def _dispatch(
    forest: Compiled, constants: torch.Tensor, x: torch.Tensor, y: torch.Tensor | None, grad: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    code, starts, roles = forest.on(x.device)
    trees, rows, count = len(starts) - 1, len(x), len(constants)
    lanes = layout.power_of_two(min(rows, 2**18 // trees, 2**22 // max(count, 1)))
    constant_terms, slopes = terms.of_constants(constants, roles)
    table = torch.cat([terms.of_variables(x[:, : forest.variables]), (x.new_zeros(rows) if y is None else y)[None]])
    out = x.new_zeros((count, lanes) if grad is not None else (trees, rows if y is None else lanes))
    formula = _formula(y is not None, 0 if grad is None else layout.power_of_two(forest.longest, 64))
    whole = [code, starts, table.contiguous(), constant_terms, *([] if grad is None else [grad])]
    slab = lanes * max(1, _MOST_STEPS // (4 * forest.longest + 2))
    for start in range(0, rows, slab):
        settings = (rows, lanes, start, min(start + slab, rows), len(table) - 1, count)
        pointwise.into(out, formula, whole=whole, settings=settings, over=(trees * lanes,))
    return out, slopes


def walk(
    forest: Compiled, constants: torch.Tensor, x: torch.Tensor, y: torch.Tensor | None, grad: torch.Tensor | None
) -> torch.Tensor:
    out, slopes = _dispatch(forest, constants, x, y, grad)
    if grad is not None:
        return terms.chain(out.sum(1), slopes)
    return out if y is None else out.sum(1) / len(x)
