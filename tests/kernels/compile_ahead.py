"""Compile kernels for a chip that is not here: `python -m tests.kernels.compile_ahead ARCH JOB`.

The real plans are built for that chip, so kernels are specialised as they would be there.
Prints the name of each that is compiled, and the shared memory that it needs.
"""

import functools
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from hwsel_kernels import (
    attention,
    conv,
    eml,
    experts,
    few_rows,
    head,
    loss,
    matmul,
    pointwise,
    reduce,
    sampling,
    tuning,
)
from hwsel_kernels.attention import decode, packed
from hwsel_kernels.blocks import formulas
from hwsel_kernels.blocks.epilogue import Epilogue
from hwsel_kernels.norm import channels, layer
from hwsel_kernels.runtime import compiler, toolchain
from hwsel_kernels.runtime.builder import build
from hwsel_kernels.runtime.executor import Executor
from hwsel_kernels.tuning import target, tiles
from hwsel_kernels.tuning.tiles import Tile
from torch_hwsel import _torch_private
from torch_hwsel._dispatch import toolchain as ops_toolchain

from ..ops.test_integration import CASES, case

META = torch.device("meta")
# KiB that one block may use, from each vendor's table of limits.
SHARED_MEMORY = {
    "sm_75": 64,
    "sm_80": 163,
    "sm_86": 99,
    "sm_90": 227,
    "sm_100": 227,
    "sm_120": 99,
    "gfx942": 64,
    "gfx1100": 64,
}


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


def pretend(arch):
    """From here on, plans are built for `arch`."""
    chip = target.Target(arch, 132, "absent", SHARED_MEMORY[arch] << 10, arch.startswith("sm_") and int(arch[3:]) >= 90)
    triton.runtime.driver.set_active(AbsentDriver(arch))
    target.of = lambda device: chip
    return chip


COMPILED = set()


def report(launches):
    for launch in launches:
        if (kernel := compiler.compile(launch, META)) not in COMPILED:
            COMPILED.add(kernel)
            print(kernel.name, kernel.metadata.shared, flush=True)


def compile(function, *args, **options):
    """The kernels of `function(builder, *args, **options)`, and of its lean plan."""
    plan = build(functools.partial(function, **options), *args)
    report(plan.launches + (plan.lean.launches if plan.lean else ()))


def compile_matmul(a, b, bias, *settings):
    compile(lambda builder, *tensors: matmul.plan(builder, matmul.Tensors(*tensors), *settings), a, b, bias)


def other_kernels_of_the_ops():
    """Each op's sample call, forward and backward, brings any kernel that has not been compiled yet."""

    def only_compile(self, values):
        names = {kernel.name for kernel in COMPILED}
        report(launch for launch in self.plan.launches if launch.kernel.__name__ not in names)
        return run(self, values)

    run, Executor._run = Executor._run, only_compile
    Executor.packed = Executor._launch_through_triton = lambda *args: None
    ops_toolchain._triton_runs_on = lambda device_type: True
    _torch_private.assert_on_device = lambda condition, message: None  # No kernel runs, so results are arbitrary.
    for name in CASES:
        args, ours, _ = case(name, torch.device("cpu"), grad=True)
        ours(*args).sum().backward()


def new(dtype, *shape):
    return torch.empty(shape, dtype=dtype, device=META)


def run_product(kind, tile, dtype):
    finish, bias = Epilogue(1, "gelu" if "activated" in kind else "relu", "activated" in kind), new(dtype, 1024)
    if kind.startswith("matmul"):
        a, b = new(dtype, 1024, 1024), new(dtype, 1024, 1024)
        b = b if kind.endswith(("nn", "tn", "ieee")) else b.T
        compile_matmul(a, b, bias, finish, "tf32" in kind, tile)
    else:
        order, taps = torch.channels_last if "last" in kind else torch.contiguous_format, 1 if "place" in kind else 3
        x, w = (t.to(memory_format=order) for t in (new(dtype, 8, 128, 16, 16), new(dtype, 1024, 128, taps, taps)))
        problem, precision = (
            conv.describe(x, w, (1, 1), (taps // 2,) * 2, (1, 1), 1),
            target.of(META).precision(dtype, "tf32" in kind),
        )
        compile(
            lambda builder, *t: conv.plan_as(builder, kind, tile, problem, conv.Tensors(*t), finish, precision),
            x,
            w,
            bias,
        )


def halves(chip):
    return [torch.float16, torch.bfloat16][: 1 + chip.has_bfloat16]


def shipped_tiles(chip, shard="0/1"):
    """Every tile that this chip can be given before it is tuned, or with `I/N` every Nth."""
    shipped = {(kind, tile) for kind, rows in tuning.of(chip).tiles.items() for tile, _ in rows}
    shipped |= {(kind, tile._replace(splits=2)) for kind, tile in shipped if kind == "matmul half nn" and tile.tma}
    if not shipped:
        kinds = {2: ["matmul half nt", "conv half channels-last"], 4: ["matmul ieee", "conv tf32 packed"]}
        shipped = {(kind, tile) for size, some in tiles.PORTABLE.items() for kind in kinds[size] for tile in some}
    first, step = map(int, shard.split("/"))
    for at, (kind, tile) in list(enumerate(sorted(shipped)))[first::step]:
        run_product(kind, tile, halves(chip)[at % len(halves(chip))] if "half" in kind else torch.float32)


def each_kernel(chip):
    """Every kernel that this chip runs."""
    half = halves(chip)[-1]
    compile(lambda builder, out: builder.launch(toolchain.hwsel_trial, 1, out) or out, new(torch.float32, 1))
    for dtype in (half, torch.float32):
        x = new(dtype, 1024, 1024)
        compile(pointwise.plan, formulas.tanh, x)
        compile(pointwise.plan, formulas.gelu_backward, x, x.T)
        compile(pointwise.plan, eml.eml, x, x)
        compile(reduce.plan, x, (1024,), dtype, formulas.activation_backward("gelu", dtype.itemsize), x, x)
    for dtype, differentiates in ((torch.float32, False), (torch.float32, True), (torch.float64, True)):
        run_forest(dtype, differentiates, 1024, 4, 5, 31)
    run_norms(half, 64, torch.channels_last)
    run_loss(half, 64, 50257, smoothing=0.1)
    run_depthwise(half, 64, 3, torch.channels_last)
    compile(sampling.plan, new(torch.float32, 2, 50257), 0.1, True)
    compile(sampling.plan_race, *[new(torch.float32, 2, 50257) for _ in range(2)])
    if chip.has_bfloat16:
        run_product("matmul half activated", tiles.PORTABLE[2][-1]._replace(splits=4), half)
        for kind in ("conv half gathered", "conv half packed"):
            run_product(kind, tiles.PORTABLE[2][-1], half)
        run_attention(1024, 128, torch.float32)
        language_models()
        tile = [tile for tile in tiles.SPLIT if tile._replace(stages=2 * tile.stages).fits(chip, 2)] or tiles.SPLIT[-1:]
        trial, finish = tuning.Split(tile[0], 1.1, 4, 1e5, 3e6, 0.0), Epilogue(1, "gelu", keep_input=True)
        for m, n, k, lean in (
            ((512, 512, 16384, False), (512, 640, 512, True), (2**15, 128, 1024, False)) if chip.has_tf32 else ()
        ):
            a, b = new(torch.float32, m, k), new(torch.float32, k, n)
            compile(plan_split, a, b, b[0], finish, trial=trial, lean=lean)
    if chip.has_tma:
        for kind in ("matmul half nt", "conv half channels-last"):
            run_product(kind, Tile(128, 64, 64, 4, 3, tma=True, resident=1), half)
    other_kernels_of_the_ops()


def plan_split(builder, a, b, bias, finish, **options):
    return matmul.split.plan(builder, matmul.describe(a, b), matmul.Tensors(a, b, bias), finish, **options)


def run_forest(dtype, differentiates, words, variables, slots, longest):
    code, x = new(torch.int32, words + 1), new(dtype, 1024, variables)
    row, grid = new(dtype, 1024) if differentiates else None, eml.Grid.of(x, words, slots, longest)
    compile(eml.plan, x, code, code, code, variables, new(dtype, words), x, row, row, grid)
    compile(eml.plan_changes, code, code, code, code, code)


def run_attention(length, width, mask=None):
    q, k = new(torch.float32, 2, 4, length, width), new(torch.float32, 2, 2, length, width)
    its_mask = mask and new(mask, 2, 1, length, length)
    inputs = attention.Inputs(q, k, k, its_mask, 0.1, True, "efficient").with_dropout(0.1, 7)
    compile(attention.plan, True, True, *inputs)
    log_sums = new(torch.float32, *attention.log_sums_shape(q))
    compile(attention.plan_backward, q, q, log_sums, mask == torch.float32, False, *inputs)


def language_models():
    for dtype, width in ((torch.bfloat16, 256), (torch.float32, 128)):
        q, numbers = new(dtype, 1000, 4, width), new(torch.float32, 5, 1000)
        inputs = q, q, q, new(torch.int32, 4, 1000), new(torch.int32, 2), 0, 1.1, 0.1
        compile(packed.plan, *inputs)
        compile(packed.plan_backward, q, q, numbers[:4], *inputs)
        query, cache = new(dtype, 1, 64, 1, width), new(dtype, 1, 1, 4096, width)
        compile(decode.plan, query, cache, cache, new(torch.int64, 1), new(torch.bool, 4096), 0.1)
        x, weights, order = new(dtype, 1000, 768), new(dtype, 8, 512, 768), new(torch.int64, 1000)
        inputs = x, weights[0], x[0], order, numbers[0], 30.0
        compile(head.plan, *inputs, order, order[0])
        compile(head.plan_backward, *inputs, numbers, 0, 512)
        compile(experts.plan, x, weights, order, new(torch.int32, 10))
        compile(experts.plan_weight_gradient, x, x, order, new(torch.int32, 10))
    weight = new(torch.bfloat16, 8192, 2048)
    compile(plan_few_rows, weight[:1], weight, weight[:, 0], weight[0], "silu")
    compile(plan_few_rows, weight[:32], weight[:256], weight[:256, 0], None, None)


def plan_few_rows(builder, x, weight, bias, gain, gate):
    third = (None, None) if gate else (weight, bias)
    return few_rows.plan(builder, x, (weight, weight, third[0]), (bias, bias, third[1]), gate, None, (gain, 1.0, 1e-6))


def run_norms(dtype, samples, order):
    x, vector = new(dtype, samples, 64, 32, 32).to(memory_format=order), new(torch.float32, 64)
    compile(channels.plan, x, None, vector, vector, vector, vector, True, 0.1, 1e-5, torch.float32)
    compile(channels.plan_backward, x, x, None, vector, vector, vector, True, torch.float32)
    x, vector, stats = new(dtype, samples, 768), new(dtype, 768), new(torch.float32, samples, 1)
    compile(layer.plan, x, 1, vector, vector, 1e-5)
    compile(layer.plan_backward, x, x, 1, vector, stats, stats)


def run_loss(dtype, rows, classes, smoothing=0.0):
    args = (
        new(dtype, rows, classes),
        new(torch.int64, rows),
        new(dtype, classes) if smoothing else None,
        -100,
        smoothing,
    )
    stats = new(torch.float32, 5, rows)
    compile(loss.plan, *args)
    compile(loss.plan_backward, *args, new(torch.float32) if smoothing else None, stats[0], stats)


def run_depthwise(dtype, side, taps, order):
    x, weight = new(dtype, 8, 96, side, side).to(memory_format=order), new(dtype, 96, 1, taps, taps)
    problem = conv.describe(x, weight, (1, 1), (taps // 2, taps // 2), (1, 1), 96)
    compile(lambda builder, *t: conv.plan(builder, problem, conv.Tensors(*t), Epilogue(), False), x, weight)
    compile(conv.depthwise.plan_weight_gradient, problem, x, x)


def narrow_attention(chip):
    run_attention(1024, 64, torch.bool)


def many_sizes(chip):
    for size in (61, 64, 130):
        run_attention(size, 32, torch.bool)
        run_attention(4 * size, 32, torch.bool)
        run_norms(torch.float32, size, torch.contiguous_format)
        run_loss(torch.float32, size, 3000 + size)
        x, weight = new(torch.float32, 33 * size, 768), new(torch.float32, 3072, 768)
        for a, b in ((x, weight.T), (x.T, x)):
            compile_matmul(a, b, b[0] if size % 2 else None, Epilogue(1 if size % 2 else None), False)
    for size in (2, 1, 16, 17, 33):
        run_forest(torch.float32, False, size + 1, size, size, size)


if __name__ == "__main__":
    arch, job, *arguments = sys.argv[1:]
    globals()[job](pretend(arch), *arguments)
