"""How a matrix product reaches its operands and its result. That is pluggable, which makes convolutions too."""

from typing import NamedTuple

import torch

from . import shader

_FETCHED = """struct Fetched { value: f32, inside: bool }
  fn used(fetched: Fetched) -> f32 { return select(0.0, fetched.value, fetched.inside); }\n"""


class Access(NamedTuple):
    """WGSL statements that see the matrix `z`, two indices, and the caller's named settings.

    `a` and `b` set `at`, the offset of element (`row`, `k`), and clear `inside` where it is padding. B's rows are the
    result's columns. `out` does the same for (`m`, `n`) of the result.
    """

    a: str
    b: str
    out: str
    a_along_k: bool  # whether neighbours in memory are neighbours along K
    b_along_k: bool
    bias: str = ""  # the offset of what to add to (`m`, `n`), if a bias is given
    fixed_k: bool = False  # whether K takes so few values that a kernel may be compiled for each
    gathers: bool = True  # whether the statements do more than multiply by strides

    def transposed(self) -> "Access":
        """For the product of B and A, in that order. So the statements must not name M or N."""
        swap = "let other = m; let m = n; let n = other;"
        return Access(self.b, self.a, f"{swap} {self.out}", self.b_along_k, self.a_along_k, *self[5:])


class Form(NamedTuple):
    access: Access
    names: tuple[str, ...]  # of the settings
    dtypes: tuple[torch.dtype, ...]  # of the result, A, B, and perhaps the bias
    finish: str  # what becomes of a result `a`

    def settings(self) -> str:
        return shader.named(self.names)

    def place(self, rows: int, columns: int) -> str:
        """Declare the settings and a workgroup's block: its `top`, `left`, matrix `z` and `part`. Spare ones return."""
        return f"""{self.settings()}
          let down = (M + {rows - 1}) / {rows}; let across = (N + {columns - 1}) / {columns};
          let top = i32(group) % down * {rows}; let left = i32(group) / down % across * {columns};
          let layer = i32(group) / down / across; let z = layer % matrices; let part = layer / matrices;
          if part >= parts {{ return; }}"""

    def functions(self, writable: tuple[bool, ...], is_within_k: bool = False) -> str:
        """`get_a(z, row, k)` and `get_b`, whose results `used` turns into numbers, and `put(part, z, m, n, value)`.

        Only using a value waits for memory, so a kernel can do other work in between. Outside the matrix it is zero.
        If every `k` `is_within_k`, a row outside repeats the last one instead, whose results `put` then drops.
        """
        text, bias = _FETCHED + shader.sink(0, "out", self.dtypes[0], "f"), ""
        for slot, (name, code, rows) in enumerate((("a", self.access.a, "M"), ("b", self.access.b, "N")), 1):
            text += shader.source(slot, name, self.dtypes[slot], "f", writable[slot])
            row, inside = (f"min(asked, {rows} - 1)", "true") if is_within_k else ("asked", f"(row < {rows}) & (k < K)")
            text += f"""fn get_{name}(z: i32, asked: i32, k: i32) -> Fetched {{
              {self.settings()} let row = {row}; var inside = {inside}; var at = 0; {code}
              return Fetched(load_{name}(u32({name}_start + select(0, at, inside))), inside);
            }}\n"""
        if len(self.dtypes) > 3:
            text += shader.source(3, "bias", self.dtypes[3], "f", writable[3])
            bias = f" + select(0.0, load_bias(u32(bias_start + {self.access.bias})), part == 0)"
        return f"""{text} fn put(part: i32, z: i32, m: i32, n: i32, value: f32) {{
          {self.settings()} var inside = (m < M) & (n < N); var at = 0;
          {{ {self.access.out} if inside {{ let a = value{bias}; store_out(u32(part * count + at), {self.finish}); }} }}
        }}\n"""
