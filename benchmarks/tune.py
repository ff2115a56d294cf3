"""Time candidate tiles on this GPU, and write its table for hwsel_kernels/runtime/tables.

python -m benchmarks.tune [--kinds WORD ...] [--output FILE]
"""

import argparse
import json
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton

from hwsel_kernels import conv, matmul
from hwsel_kernels.blocks.epilogue import Epilogue
from hwsel_kernels.runtime import target, tiles
from hwsel_kernels.runtime.tiles import Tile

from . import timing

SQUARE = [(1, n, n, n) for n in (128, 512, 1024, 2048, 4096)]
LAYERS = [
    (1, 8192, 3072, 768),
    (1, 8192, 768, 3072),
    (1, 768, 768, 8192),
    (1, 64, 256, 256),
    (1, 65536, 64, 256),
]
SKINNY = [(1, m, 4096, 4096) for m in (1, 16, 128, 512)] + [(1, 16, 1024, 4096), (1, 16, 16384, 4096)]
BATCHED = [(32, 512, 512, 512), (96, 1024, 1024, 64), (96, 1024, 64, 1024), (512, 128, 128, 128)]
HALF_SHAPES = [*SQUARE, (1, 8192, 8192, 8192), *LAYERS, *SKINNY, *BATCHED]
# Pictures, input channels, output channels, side, kernel.
CONV_SHAPES = [
    (128, 64, 64, 56, 3), (128, 128, 128, 28, 3), (128, 256, 256, 14, 3), (128, 512, 512, 7, 3),
    (128, 64, 256, 56, 1), (128, 1024, 256, 14, 1), (8, 64, 64, 28, 3), (8, 256, 256, 14, 3),
]  # fmt: skip

TMA = [
    Tile(*sizes, tma=True, resident=resident, pieces=pieces)
    for *sizes, resident, pieces in [
        (128, 256, 64, 8, 3, 1, 1), (128, 256, 64, 8, 4, 1, 4), (128, 256, 64, 8, 3, 1, 4), (128, 256, 64, 8, 4, 0, 1),
        (256, 128, 64, 8, 4, 1, 2), (256, 128, 64, 8, 4, 0, 1), (128, 128, 64, 4, 3, 0, 1), (128, 128, 64, 4, 3, 2, 2),
        (128, 128, 64, 8, 3, 0, 1), (128, 128, 64, 4, 5, 1, 1), (256, 64, 64, 4, 2, 0, 1), (256, 64, 64, 4, 4, 1, 1),
        (128, 64, 64, 4, 3, 0, 1), (128, 64, 64, 4, 4, 2, 1), (64, 128, 64, 4, 6, 0, 1), (64, 64, 64, 4, 4, 0, 1),
    ]
]  # fmt: skip
CONV_TMA = [
    Tile(*sizes, tma=True, resident=resident)
    for *sizes, resident in [
        (256, 128, 64, 8, 3, 1), (256, 128, 64, 8, 3, 0), (128, 256, 64, 8, 3, 1), (128, 256, 64, 8, 3, 0),
        (256, 64, 64, 4, 4, 1), (256, 64, 64, 4, 2, 0), (256, 64, 64, 8, 4, 1), (128, 128, 64, 4, 3, 0),
        (128, 128, 64, 8, 3, 0), (128, 128, 64, 4, 2, 2), (128, 128, 64, 4, 5, 1), (128, 64, 64, 4, 4, 2),
        (128, 64, 64, 4, 3, 0), (128, 64, 64, 4, 2, 3), (64, 64, 64, 4, 4, 0), (64, 256, 64, 4, 2, 2),
    ]
]  # fmt: skip
DEEP_TMA = [Tile(64, 64, 128, 4, 6, tma=True), Tile(64, 32, 256, 4, 4, tma=True)]
HALF = [
    Tile(128, 256, 64, 8, 3), Tile(128, 128, 64, 4, 3), Tile(128, 128, 32, 4, 4), Tile(128, 64, 64, 4, 3),
    Tile(256, 64, 32, 4, 4), Tile(64, 64, 64, 4, 4),
]  # fmt: skip
HALF_SKINNY = [
    Tile(16, 32, 256, 4, 5), Tile(16, 64, 128, 4, 5), Tile(32, 32, 64, 4, 4),
    Tile(16, 64, 128, 4, 5, splits=4), Tile(16, 64, 128, 4, 5, splits=8), Tile(128, 128, 64, 4, 3, splits=4),
]  # fmt: skip
SINGLE = [
    Tile(128, 128, 32, 8, 3), Tile(128, 64, 32, 4, 3), Tile(64, 64, 32, 4, 3), Tile(32, 32, 32, 4, 3),
]  # fmt: skip
SINGLE_SKINNY = [Tile(16, 32, 64, 2, 4), Tile(16, 32, 64, 2, 4, splits=8), Tile(64, 64, 32, 4, 3, splits=8)]

KINDS: dict[str, tuple[list[Any], list[Tile]]] = {
    **{f"matmul half {k}": (HALF_SHAPES, TMA + DEEP_TMA + HALF + HALF_SKINNY) for k in ("nn", "nt", "activated")},
    **{f"matmul {k}": (SQUARE[:4] + LAYERS[2:] + SKINNY[1:3], SINGLE + SINGLE_SKINNY) for k in ("ieee", "tf32")},
    "conv half nhwc": (CONV_SHAPES, CONV_TMA + HALF),
    "conv half nchw": (CONV_SHAPES[1::2], HALF[1:]),
    **{f"conv {k} {order}": (CONV_SHAPES[1::2], SINGLE) for k in ("ieee", "tf32") for order in ("nhwc", "nchw")},
}


class Work(NamedTuple):
    sizes: tuple[int, ...]
    args: list[torch.Tensor | None]
    plan: Callable[[Tile], Callable[..., Any]]


def work(kind: str, shape: tuple[int, ...]) -> Work:
    def new(*sizes: int) -> torch.Tensor:
        return torch.randn(sizes, device="cuda", dtype=torch.bfloat16 if "half" in kind else torch.float32)

    tf32 = "tf32" in kind
    if kind.startswith("conv"):
        pictures, inputs, outputs, side, taps = shape
        order = torch.channels_last if "nhwc" in kind else torch.contiguous_format
        x, w = (
            t.to(memory_format=order) for t in (new(pictures, inputs, side, side), new(outputs, inputs, taps, taps))
        )
        p = conv.describe(x, w, (1, 1), (taps // 2,) * 2, (1, 1), 1)
        return Work(p.sizes, [x, w, new(outputs)], lambda tile: conv.plan(p, x, w, Epilogue(1, "relu"), tf32, tile))
    matrices, m, n, k = shape
    a, b = new(matrices, m, k), new(matrices, k, n) if kind.endswith("nn") else new(matrices, n, k).mT
    finish, bias = (Epilogue(1, "gelu"), new(n)) if "activated" in kind else (Epilogue(), None)
    return Work(shape, [a, b, bias], lambda tile: matmul.plan(a, b, finish, tf32, tile))


def sensible(sizes: tuple[int, ...], tile: Tile) -> bool:
    matrices, m, n, k = sizes
    count = matrices * -(-m // tile.m) * -(-n // tile.n)
    fits = tile.m <= max(2 * m, 64) and tile.n <= max(n, 64)
    return fits and (tile.splits == 1 or (count < 132 and k >= 1024)) and (count < 4096 or tile.m * tile.n >= 4096)


def runs(kind: str, shape: tuple[int, ...], candidates: list[Tile]) -> Iterator[tuple[Work, Tile, Callable[..., Any]]]:
    """Each candidate that compiles and fits this chip."""
    job = work(kind, shape)
    for tile in candidates:
        if sensible(job.sizes, tile):
            try:
                run = job.plan(tile)
                run(*job.args)
            except triton.errors.TritonError as error:
                print(f"{kind} {shape} {tuple(tile)}: {str(error)[-120:]}", file=sys.stderr)
            else:
                yield job, tile, run


def compile_ahead(kind: str, tile: Tile) -> None:
    for shape in KINDS[kind][0]:
        list(runs(kind, shape, [tile]))


def tune(kind: str, shape: tuple[int, ...]) -> list[Any]:
    found = list(runs(kind, shape, KINDS[kind][1]))
    job = found[0][0]
    sets, expected = timing.rotation(job.args), found[-1][2](*job.args)[0].float()
    batches = {}
    for _, tile, run in found:
        error = (run(*job.args)[0] - expected).norm() / expected.norm()
        if not error < 5e-3:
            raise RuntimeError(f"{kind} {shape}: {tile} and {found[-1][1]} differ by {error}")
        batches[tile] = timing.batch(run, sets, job.args[0].device, 0.002, graph=True)
    seconds = {tile: batch.seconds() for tile, batch in batches.items()}
    # The clock moves with the load, so the leaders meet again, in turns.
    leaders = sorted(seconds, key=seconds.__getitem__)[:5]
    rounds = [[batches[tile].seconds() for tile in leaders] for _ in range(7)]
    final = dict(zip(leaders, torch.tensor(rounds).median(0).values.tolist(), strict=True))
    best = min(final, key=final.__getitem__)
    plain = min((tile for tile in seconds if not tile.tma), key=seconds.__getitem__)
    print(
        kind,
        shape,
        *(f"{[*map(int, t)]} {s * 1e6:.1f}us" for t, s in (final | {plain: seconds[plain]}).items()),
    )
    return [job.sizes, best, plain] if best.tma else [job.sizes, best]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kinds", nargs="+", default=[""], help="tune only kinds that contain one of these")
    parser.add_argument("--output", type=Path, help="default: this GPU's table in the source tree")
    options = parser.parse_args()
    arch = target.of(torch.device("cuda")).arch
    kinds = [kind for kind in KINDS if any(word in kind for word in options.kinds)]
    if arch != "sm_90":
        for kind in kinds:
            KINDS[kind][1][:] = [tile for tile in KINDS[kind][1] if not tile.tma]
    with ProcessPoolExecutor(min(os.cpu_count() or 1, 14), multiprocessing.get_context("spawn")) as pool:
        list(pool.map(compile_ahead, *zip(*[(kind, tile) for kind in kinds for tile in KINDS[kind][1]], strict=True)))

    table = {kind: [[shape, *best] for shape, best in rows] for kind, rows in tiles.table(arch).items()}
    for kind in kinds:
        table[kind] = [tune(kind, shape) for shape in KINDS[kind][0]]
        torch.cuda.empty_cache()
    sections = (f'"{kind}": [\n  ' + ",\n  ".join(map(json.dumps, rows)) + "\n]" for kind, rows in table.items())
    output = options.output or Path(tiles.__file__).with_name("tables") / f"{arch}.json"
    output.write_text("{\n" + ",\n".join(sections) + "\n}\n")


if __name__ == "__main__":
    main()
