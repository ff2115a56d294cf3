"""Compile every shipped tile for a chip that is not here: `python -m tests.ops.compile_ahead ARCH`.

The real launchers run on meta tensors, so kernels are specialised as they would be on that chip.
Prints each kernel's name and the shared memory that it needs.
"""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from hwsel_kernels import conv, eml, formulas, launch, matmul, pointwise, reduce, target, tiles
from hwsel_kernels.epilogue import Epilogue


class AbsentDriver:
    def __init__(self, arch):
        nvidia = arch.startswith("sm_")
        self.target = (
            GPUTarget("cuda", int(arch[3:]), 32) if nvidia else GPUTarget("hip", arch, 64 if "gfx9" in arch else 32)
        )

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def pretend(arch, report):
    """From here on, a launch compiles its kernel for `arch` and passes it to `report`."""
    chip = target.Target(arch, 132)
    triton.runtime.driver.set_active(AbsentDriver(arch))
    target.of = lambda device: chip
    launch.Launch.__call__ = lambda self, *args: report(
        self.kernel.run(*args, *self.fixed, grid=(1,), warmup=True, **self.options)
    )
    return chip


def new(dtype, *shape):
    return torch.empty(shape, dtype=dtype, device="meta")


def run_product(kind, tile, dtype):
    finish, bias, tf32 = (
        Epilogue(1, "gelu" if "activated" in kind else "relu"),
        new(dtype, 1024),
        "tf32" in kind,
    )
    if kind.startswith("matmul"):
        a, b = new(dtype, 1024, 1024), new(dtype, 1024, 1024)
        b = b if kind.endswith("nn") else b.T
        matmul.plan(a, b, finish, tf32, tile)(a, b, bias)
    else:
        order = torch.channels_last if "nhwc" in kind else torch.contiguous_format
        x, w = (t.to(memory_format=order) for t in (new(dtype, 8, 128, 16, 16), new(dtype, 1024, 128, 3, 3)))
        conv.plan(conv.describe(x, w, (1, 1), (1, 1), (1, 1), 1), x, w, finish, tf32, tile)(x, w, bias)


def compile_everything(chip):
    halves = [torch.float16, torch.bfloat16][: 1 + chip.has_bfloat16]
    shipped = {(kind, tile) for kind, rows in tiles.table(chip.arch).items() for _, best in rows for tile in best}
    if not shipped:
        kinds = {2: ["matmul half nt", "conv half nhwc"], 4: ["matmul ieee", "conv tf32 nchw"]}
        shipped = {(kind, tile) for size, some in tiles.PORTABLE.items() for kind in kinds[size] for tile in some}
        shipped.add(("matmul half activated", tiles.PORTABLE[2][-1]._replace(splits=4)))
    for turn, (kind, tile) in enumerate(sorted(shipped)):
        run_product(kind, tile, halves[turn % len(halves)] if "half" in kind else torch.float32)
    for dtype in (halves[-1], torch.float32):
        x = new(dtype, 1024, 1024)
        pointwise.plan(formulas.tanh, x)(x)
        pointwise.plan(formulas.gelu_backward, x, x.T)(x, x.T)
        reduce.plan(x, (1024,), dtype)(x)
    for dtype, differentiates in ((torch.float32, False), (torch.float32, True), (torch.float64, True)):
        x, row, words = new(dtype, 1024, 4), new(dtype, 1024), new(torch.int32, 1024)
        eml.plan([words] * 3, 4, 5, 31, row, x, differentiates)(row, x, *[row if differentiates else None] * 2)
    if chip.splits_float32:
        for m, k in ((4096, 4096), (512, 16384)):
            a, b = new(torch.float32, m, k), new(torch.float32, k, m)
            matmul.plan(a, b, Epilogue(1, "gelu", keep_input=True), False)(a, b, b[0])


if __name__ == "__main__":
    compile_everything(pretend(sys.argv[1], lambda kernel: print(kernel.name, kernel.metadata.shared, flush=True)))
