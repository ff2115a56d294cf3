"""The matrix product in tiles. Of sixteen by sixteen threads, each holds 4 by 4 results for every 64 by 64 of a tile.

Shared memory holds `depth` values of K for each operand, as vectors of four rows. Those lie a quarter of the tile
apart, so that neighbouring threads load and store neighbouring rows.

A large tile is quick only while a thread has few enough registers for two workgroups to share a multiprocessor. So it
either keeps no flags for the end of K, or fetches half as much at a time, into a second buffer.
"""

from typing import NamedTuple

from . import shader
from .access import Form
from .shader import THREADS

DEPTH = 16  # in all the buffers together


class Tile(NamedTuple):
    m: int
    n: int
    buffers: int = 1
    divides_k: bool = False  # whether the depth does

    @property
    def depth(self) -> int:
        return DEPTH // self.buffers

    @property
    def shared_bytes(self) -> int:
        return DEPTH * sum(4 * rows + 16 for rows in (self.m, self.n))


def generate(choice: tuple[Form, Tile], writable: tuple[bool, ...]) -> str:
    form, tile = choice
    text, declare, fetch, stage, deep = form.functions(writable, tile.divides_k), "", "", "", tile.depth
    side = "[side]" if tile.buffers > 1 else ""
    sides = ("a", form.access.a_along_k, tile.m, "top"), ("b", form.access.b_along_k, tile.n, "left")
    for name, along_k, rows, first in sides:
        fours = rows // 4
        text += shader.grid(f"{name}_tile", deep, fours, tile.buffers)
        for lap in range(fours * deep // THREADS):
            if along_k:
                four, k = f"i32(thread / {deep}u) + {lap * THREADS // deep}", f"i32(thread % {deep}u)"
            else:
                four, k = f"i32(thread % {fours}u)", f"i32(thread / {fours}u) + {lap * THREADS // fours}"
            held = [f"{name}_next{lap}{i}" for i in range(4)]
            for i, each in enumerate(held):
                declare += f"var {each}: Fetched;"
                fetch += f"{each} = get_{name}(z, {first} + {four} + {i * fours}, depth + {k});\n"
            stage += f"{name}_tile{side}[{k}][{four}] = vec4({', '.join(f'used({each})' for each in held)});\n"

    cells = [(p, i, q) for p in range(tile.m // 64) for i in range(4) for q in range(tile.n // 64)]
    declare += "".join(f"var sum{p}{i}{q} = vec4(0.0);" for p, i, q in cells)
    multiply = ""
    for depth in range(deep):
        multiply += "{" + "".join(f"let a{p} = a_tile{side}[{depth}][{16 * p} + y];" for p in range(tile.m // 64))
        multiply += "".join(f"let b{q} = b_tile{side}[{depth}][{16 * q} + x];" for q in range(tile.n // 64))
        multiply += "".join(f"sum{p}{i}{q} = fma(vec4(a{p}[{i}]), b{q}, sum{p}{i}{q});" for p, i, q in cells) + "}\n"
    store = "".join(
        f"put(part, z, top + y + {16 * p + i * tile.m // 4}, left + x + {16 * q + j * tile.n // 4}, sum{p}{i}{q}[{j}]);"
        for p, i, q in cells
        for j in range(4)
    )
    steps, advance = "steps", f"depth += {deep};"
    if tile.divides_k:  # Nothing then checks `k`, so no step goes past K. The last one's fetch is never used.
        steps, advance = f"min(steps, K / {deep} - part * steps)", f"depth = min(depth + {deep}, K - {deep});"
    before, step = "", f"{stage} workgroupBarrier(); {advance} {fetch} {multiply} workgroupBarrier();"
    if tile.buffers > 1:
        before = f"var side = 0; {stage} workgroupBarrier();"
        step = f"{advance} {fetch} {multiply} side = 1 - side; {stage} workgroupBarrier();"
    return shader.program(
        text,
        f"""{form.place(tile.m, tile.n)}
        let x = i32(thread % 16u); let y = i32(thread / 16u);
        {declare}
        var depth = part * steps * {deep}; let own_steps = {steps};
        {fetch} {before}
        for (var step = 0; step < own_steps; step++) {{ {step} }}
        {store}""",
    )
