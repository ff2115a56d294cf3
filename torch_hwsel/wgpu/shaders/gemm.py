"""The tiled matrix product. How it reads its operands is pluggable, which makes convolutions too."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from hwsel_kernels.runtime import layout

from .. import tensors
from . import reduction, shader
from .pointwise import Formula
from .shader import THREADS, word

_DEPTH = 16
_MOST_STEPS = 512  # along K, in one workgroup: software adapters cut long loops off


class Access(NamedTuple):
    """WGSL statements that see the matrix `z`, the indices, and the caller's named settings.

    `a` and `b` set `at`, the offset of element (`row`, `k`), and clear `inside` where it is padding.
    B's rows are the result's columns. `out` is the offset of (`m`, `n`) in the contiguous result.
    """

    a: str
    b: str
    out: str
    a_along_k: bool  # whether neighbours in memory are neighbours along K
    b_along_k: bool
    bias: str = ""  # the offset of what to add to (`m`, `n`), if a bias is given


class _Form(NamedTuple):
    access: Access
    names: tuple[str, ...]
    dtypes: tuple[torch.dtype, ...]
    tile: tuple[int, int]


def _generate(form: _Form, writable: tuple[bool, ...]) -> str:
    """Sixteen by sixteen threads. Each holds 4 by 4 results for every 64 by 64 of the tile."""
    access, (tile_m, tile_n) = form.access, form.tile
    settings = "".join(f"let {name} = i32({word(i)});" for i, name in enumerate(form.names))
    text = shader.sink(0, "out", form.dtypes[0], "f")
    fetch = stage = declare = ""
    sides = (
        ("a", access.a, access.a_along_k, tile_m, "top", "M"),
        ("b", access.b, access.b_along_k, tile_n, "left", "N"),
    )
    for slot, (name, code, along_k, rows, first, limit) in enumerate(sides, 1):
        fours = rows // 4
        text += shader.source(slot, name, form.dtypes[slot], "f", writable[slot])
        # One spare column keeps threads that run along K in separate memory banks.
        text += f"""var<workgroup> {name}_tile: array<vec4<f32>, {_DEPTH * (fours + 1)}>;
          fn get_{name}(z: i32, row: i32, k: i32) -> f32 {{
            {settings} var inside = row < {limit} && k < K; var at = 0; {code}
            return select(0.0, load_{name}(u32({name}_start + select(0, at, inside))), inside);
          }}\n"""
        for turn in range(rows // 64):
            number = f"(t + {turn * THREADS})"
            four, k = (f"{number} / {_DEPTH}", f"t % {_DEPTH}") if along_k else (f"t % {fours}", f"{number} / {fours}")
            values = ", ".join(f"get_{name}(z, {first} + {four} * 4 + {i}, depth + {k})" for i in range(4))
            declare += f"var {name}_next{turn}: vec4<f32>;"
            fetch += f"{name}_next{turn} = vec4({values});\n"
            stage += f"{name}_tile[{k} * {fours + 1} + {four}] = {name}_next{turn};\n"

    cells = [(p, i, q) for p in range(tile_m // 64) for i in range(4) for q in range(tile_n // 64)]
    declare += "".join(f"var sum{p}{i}{q} = vec4(0.0);" for p, i, q in cells)
    multiply = ""
    for depth in range(_DEPTH):
        multiply += "{" + "".join(
            f"let a{p} = a_tile[{depth * (tile_m // 4 + 1) + 16 * p}u + y];" for p in range(tile_m // 64)
        )
        multiply += "".join(
            f"let b{q} = b_tile[{depth * (tile_n // 4 + 1) + 16 * q}u + x];" for q in range(tile_n // 64)
        )
        multiply += "".join(f"sum{p}{i}{q} = fma(vec4(a{p}[{i}]), b{q}, sum{p}{i}{q});" for p, i, q in cells) + "}\n"
    bias = ""
    if len(form.dtypes) > 3:
        text += shader.source(3, "bias", form.dtypes[3], "f", writable[3])
        bias = f" + select(0.0, load_bias(u32(bias_start + {access.bias})), part == 0)"
    put = f"store_out(u32(part * count + {access.out}), values[{{}}]{bias});"
    stores = "".join(f"{{ let n = first + {j}; if m < M && n < N {{ {put.format(j)} }} }}" for j in range(4))
    text += f"fn put(part: i32, z: i32, m: i32, first: i32, values: vec4<f32>) {{ {settings} {stores} }}"
    store = "".join(
        f"put(part, z, top + {64 * p + i} + i32(y) * 4, left + {64 * q} + i32(x) * 4, sum{p}{i}{q});"
        for p, i, q in cells
    )
    return shader.program(
        text,
        f"""{settings}
        let t = i32(thread); let x = thread % 16u; let y = thread / 16u;
        let down = (M + {tile_m - 1}) / {tile_m}; let across = (N + {tile_n - 1}) / {tile_n};
        let top = i32(group) % down * {tile_m}; let left = i32(group) / down % across * {tile_n};
        let layer = i32(group) / down / across; let z = layer % matrices; let part = layer / matrices;
        if part >= parts {{ return; }}
        {declare}
        var depth = part * steps * {_DEPTH};
        {fetch}
        for (var step = 0; step < steps; step++) {{
          {stage} workgroupBarrier();
          depth += {_DEPTH};
          {fetch} {multiply} workgroupBarrier();
        }}
        {store}""",
    )


def product(
    access: Access,
    a: torch.Tensor,
    b: torch.Tensor,
    shape: Sequence[int],
    sizes: Sequence[int],
    bias: torch.Tensor | None = None,
    /,
    **settings: int,
) -> torch.Tensor:
    """A new contiguous tensor of `shape`. `sizes` is (matrices, M, N, K), and a `bias` needs K to be positive."""
    if a.dtype != b.dtype or shader.letter(a.dtype) != "f" or a.is_cpu or b.is_cpu:
        raise shader.Unsupported
    matrices, m, n, k = sizes
    if 0 in sizes:
        return a.new_zeros(shape)
    software = tensors.block_of(a).runtime.is_software
    large = not software and matrices * m * n * k >= 2**27
    tile_m, tile_n = (128 if large and size >= 128 else 64 for size in (m, n))
    tiles, steps = matrices * layout.cdiv(m, tile_m) * layout.cdiv(n, tile_n), layout.cdiv(k, _DEPTH)
    parts = max(layout.cdiv(steps, _MOST_STEPS), min((4 if software else 512) // tiles, steps // 16))
    out = tensors.empty(a.device, *((shape, a.dtype) if parts == 1 else ((parts, *shape), torch.float32)))
    settings |= {
        "matrices": matrices, "M": m, "N": n, "K": k, "parts": parts, "steps": layout.cdiv(steps, parts),
        "count": matrices * m * n, "a_start": int(a.storage_offset()), "b_start": int(b.storage_offset()),
    }  # fmt: skip
    read = [a, b] if bias is None else [a, b, bias]
    settings["bias_start"] = int(read[-1].storage_offset())
    form = _Form(access, tuple(settings), (out.dtype, *(t.dtype for t in read)), (tile_m, tile_n))
    shader.run(_generate, form, [out], read, list(settings.values()), tiles * parts)
    return out if parts == 1 else reduction.reduce("sum", [0], a.dtype, Formula("a", "f", "f"), out, keepdim=False)
