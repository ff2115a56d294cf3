"""The kernels that only some tile choices reach: TMA, persistent and split-K."""

import random

import pytest
import torch

from ..ops.references import REFERENCES, assert_near

pytest.importorskip("triton")

from hwsel_kernels import conv, matmul, pointwise, tuning
from hwsel_kernels.blocks import formulas
from hwsel_kernels.blocks.epilogue import Epilogue
from hwsel_kernels.matmul import misaligned
from hwsel_kernels.runtime.builder import build
from hwsel_kernels.runtime.executor import Executor
from hwsel_kernels.tuning import tiles
from hwsel_kernels.tuning.tiles import Tile

TMA_TILES = [Tile(64, 64, 64, 4, 3, tma=True), Tile(64, 128, 64, 4, 3, tma=True, resident=1, pieces=2)]


def run(function, *args):
    """Build the plan of `function(builder, *args)`, and run it."""
    return Executor(build(function, *args))(*args)


def multiply(a, b, bias=None, finish=Epilogue(), tf32=False, **options):  # noqa: B008
    return run(lambda builder, *args: matmul.plan(builder, matmul.Tensors(*args), finish, tf32, **options), a, b, bias)


def convolve_as(kind, tile, problem, finish, precision, *tensors):
    return run(
        lambda builder, *t: conv.plan_as(builder, kind, tile, problem, conv.Tensors(*t), finish, precision), *tensors
    )


def operand(shape, form, device):
    if form == "transposed":
        return operand((*shape[:-2], shape[-1], shape[-2]), "plain", device).mT
    values = torch.randn(torch.Size(shape).numel() + 1, device=device).half()
    return (values[1:] if form == "misaligned" else values[:-1]).view(shape)


@pytest.mark.parametrize(
    "tile",
    [*TMA_TILES, Tile(32, 32, 32, 4, 2, splits=3), TMA_TILES[1]._replace(splits=2)],
    ids=["tma", "persistent", "split-k", "tma split-k"],
)
@pytest.mark.parametrize("forms", [("plain", "plain"), ("transposed", "transposed"), ("misaligned", "transposed")])
@pytest.mark.parametrize(("a", "b"), [((200, 136), (136, 264)), ((3, 72, 80), (3, 80, 40)), ((67, 131), (2, 131, 69))])
def test_matmul(a, b, forms, tile, hopper, launches):
    a, b = operand(a, forms[0], hopper), operand(b, forms[1], hopper)
    bias = torch.randn(b.shape[-1], device=hopper).half()
    exact = a.double() @ b.double() + bias.double()
    out, before = multiply(a, b, bias, Epilogue(1, "silu", keep_input=True), tile=tile)
    assert_near(before, exact)
    assert_near(out, torch.nn.functional.silu(exact))
    assert launches[-1] == ("hwsel_matmul_tma" if tile.splits == 1 else "hwsel_matmul_join")


@pytest.mark.parametrize("copies", [(False, False), (True, False), (False, True), (True, True)])
@pytest.mark.parametrize("form", ["plain", "transposed"])
def test_a_misaligned_operand_is_copied_if_that_was_chosen(form, copies, hopper, launches, monkeypatch):
    monkeypatch.setattr(misaligned, "choose", lambda chip, kind, p: (TMA_TILES[1], copies))
    a, b = operand((3, 72, 136), form, hopper), operand((3, 136, 200), form, hopper)
    assert_near(multiply(a, b)[0], a.double() @ b.double())
    assert launches == ["hwsel_pointwise"] * sum(copies) + ["hwsel_matmul_tma"]


@pytest.mark.parametrize(("width", "pitch"), [(24, 32), (32, 40), (24, 28), (20, 24), (2056, 2064)])
def test_pointwise_rows_in_vectors_of_eight_or_not(width, pitch, triton_device):
    a = torch.randn(3, 6, pitch, device=triton_device).half()[:, :5, :width]
    for b in (a[0, 0], a[..., :1], a.contiguous()):
        torch.testing.assert_close(run(pointwise.plan, formulas.mul, a, b), a * b, rtol=0, atol=0)


@pytest.mark.parametrize("tile", TMA_TILES, ids=["tma", "persistent"])
@pytest.mark.parametrize(("taps", "padding", "dilation"), [((3, 3), (1, 1), (1, 1)), ((1, 2), (0, 3), (1, 2))])
@pytest.mark.parametrize("form", ["plain", "misaligned"])
def test_conv2d(form, taps, padding, dilation, tile, hopper, launches, monkeypatch):
    monkeypatch.setattr(tuning, "fastest", lambda chip, kind, work, tma: (1.0, tile if tma else tiles.PORTABLE[2][1]))
    x = operand((3, 7, 9, 128), form, hopper).permute(0, 3, 1, 2)
    weight = operand((72, *taps, 128), "plain", hopper).permute(0, 3, 1, 2)
    bias = torch.randn(72, device=hopper).half()
    problem = conv.describe(x, weight, (1, 1), padding, dilation, 1)
    assert conv.tma.suits(problem)

    def plan(builder, *tensors):
        return conv.plan(builder, problem, conv.Tensors(*tensors), Epilogue(1, "relu"), False)

    exact = REFERENCES["conv2d"](x.double(), weight.double(), bias.double(), 1, padding, dilation, activation="relu")
    assert_near(run(plan, x, weight, bias)[0], exact)
    assert set(launches) == {"hwsel_conv2d_tma" if form == "plain" else "hwsel_conv2d"}


@pytest.mark.parametrize("seed", range(30))
def test_packed_conv2d(seed, hopper):
    dice, one_tap = random.Random(seed), seed % 3 == 0
    taps, stride, dilation, padding = ((dice.randint(low, 3), dice.randint(low, 3)) for low in (1, 1, 1, 0))
    if one_tap:
        taps, stride, padding = (1, 1), (1, 1), (0, 0)
    dtype, channels = dice.choice([torch.float32, torch.float16]), dice.choice([3, 9, 16, 19, 40])
    x = torch.randn(2, channels, dice.randint(7, 8), dice.randint(7, 10), device=hopper).to(dtype)
    x = x.to(memory_format=torch.channels_last) if seed % 4 == 1 else x
    weight = torch.randn(dice.choice([8, 19, 72]), channels, *taps, device=hopper).to(dtype)
    bias, problem = torch.randn_like(weight[:, 0, 0, 0]), conv.describe(x, weight, stride, padding, dilation, 1)
    name = "tf32" if dtype == torch.float32 else "half"
    kind = f"conv {name} {'in place' if conv.packed.reads_in_place(problem) and seed % 2 == 0 else 'packed'}"
    tile, precision = dice.choice(tiles.CANDIDATES[kind]), name.replace("half", "ieee")
    exact = REFERENCES["conv2d"](x.double(), weight.double(), bias.double(), stride, padding, dilation)
    out, before = convolve_as(kind, tile, problem, Epilogue(1, "silu", True), precision, x, weight, bias)
    for actual, expected in ((before, exact), (out, torch.nn.functional.silu(exact))):
        assert (actual - expected).norm() / expected.norm() < 4e-4  # truncating to TF32 would give 8e-4


def test_a_packed_infinity_or_nan_reaches_only_the_results_that_read_it(hopper):
    x, weight = torch.randn(2, 16, 5, 5, device=hopper), torch.randn(8, 16, 3, 3, device=hopper)
    x[0, 3, 4, 4], x[1, 0, 2, 0] = torch.inf, torch.tensor(-1, dtype=torch.int32).view(torch.float32)
    problem = conv.describe(x, weight, (1, 1), (1, 1), (1, 1), 1)
    out, _ = convolve_as("conv tf32 packed", tiles.PORTABLE[4][1], problem, Epilogue(), "tf32", x, weight)
    torch.testing.assert_close(
        out.cpu(), REFERENCES["conv2d"](x.cpu(), weight.cpu(), None, 1, 1), atol=0.05, rtol=0, equal_nan=True
    )


@pytest.mark.parametrize("tile", tiles.SPLIT[1::2], ids=["pointers", "low"])
@pytest.mark.parametrize("sizes", [(200, 136, 330), (70, 140, 2000), (700, 72, 132)], ids=["plain", "long", "narrow"])
def test_the_split_without_tma(sizes, tile, hopper):
    m, n, k = sizes
    m *= 1 if hopper.type == "cpu" or m < 700 else 33
    a, b = torch.randn(m, k, device=hopper), torch.randn(k, n, device=hopper)
    trial = tuning.Split(tile, 1.1, 4, 1e5, 3e6, 0.0)

    def plan(builder, a, b):
        return matmul.split.plan(builder, matmul.describe(a, b), matmul.Tensors(a, b), Epilogue(), trial=trial)

    exact = a.double() @ b.double()
    assert (run(plan, a, b)[0] - exact).norm() / exact.norm() < 3e-7


@pytest.mark.parametrize("tf32", [False, True])
def test_an_operand_is_copied_to_the_layout_that_multiplies_fastest(tf32, hopper, launches, monkeypatch):
    monkeypatch.setattr(matmul, "_USES", {"ieee": 8, "tf32": 8})
    a, b = torch.randn(2, 300, 60, device=hopper).mT, torch.randn(2, 300, 60, device=hopper)
    b = b if tf32 else b.mT.contiguous().mT
    out, _ = multiply(a, b, tf32=tf32)
    assert launches.count("hwsel_pointwise") == 1 + tf32
    assert (out - a.double() @ b.double()).norm() / out.norm() < (2e-3 if tf32 else 1e-6)


SHIPPED = [pytest.param(tile, marks=pytest.mark.gpu) for tile in tiles.CANDIDATES["matmul half nn"] if tile.tma]


@pytest.mark.parametrize("tile", [*TMA_TILES, TMA_TILES[1]._replace(splits=2), None, *SHIPPED], ids=str)
@pytest.mark.parametrize("form", ["plain", "transposed"])
def test_without_room_an_odd_matmul_copies_nothing_and_gives_the_same_bits(form, tile, hopper, monkeypatch):
    m, n, k = (71, 40, 4001) if hopper.type == "cpu" else (1031, 520, 8193)
    monkeypatch.setattr(matmul.tma, "suits", lambda problem: True)
    args = operand((m, k), form, hopper), operand((k, n), "plain", hopper)
    plan = build(lambda builder, *t: matmul.plan(builder, matmul.Tensors(*t), Epilogue(), False, tile, True)[0], *args)
    if plan.launches[0].kernel is matmul.portable.hwsel_matmul:  # The rule may choose that kernel in any case.
        assert tile is None and plan.lean is None
        return
    assert plan.lean.nbytes <= m * n * 2 + (args[0].nbytes + args[1].nbytes) / 10 < plan.nbytes
    fastest, lean = (Executor(each)(*args) for each in (plan._replace(lean=None), plan.lean))
    assert torch.equal(fastest, lean)
    assert_near(lean, args[0].double() @ args[1].double())
