"""The kernels that only some tile choices reach: TMA, persistent and split-K."""

import pytest
import torch

from ..ops.twins import TWINS, assert_near

pytest.importorskip("triton")

from hwsel_kernels import conv, matmul
from hwsel_kernels.blocks.epilogue import Epilogue
from hwsel_kernels.runtime import tiles
from hwsel_kernels.runtime.tiles import Tile

TMA_TILES = [Tile(64, 64, 64, 4, 3, tma=True), Tile(64, 128, 64, 4, 3, tma=True, resident=1, pieces=2)]


def calls(device):
    """On a GPU, a second call takes the kept launch. The interpreter has none."""
    return range(1 if device.type == "cpu" else 2)


def operand(shape, form, device):
    if form == "transposed":
        return operand((*shape[:-2], shape[-1], shape[-2]), "plain", device).mT
    values = torch.randn(torch.Size(shape).numel() + 1, device=device).half()
    return (values[1:] if form == "misaligned" else values[:-1]).view(shape)


@pytest.mark.parametrize("tile", [*TMA_TILES, Tile(32, 32, 32, 4, 2, splits=3)], ids=["tma", "persistent", "split-k"])
@pytest.mark.parametrize("forms", [("plain", "plain"), ("transposed", "transposed"), ("misaligned", "transposed")])
@pytest.mark.parametrize(("a", "b"), [((200, 136), (136, 264)), ((3, 72, 80), (3, 80, 40)), ((67, 131), (2, 131, 69))])
def test_matmul(a, b, forms, tile, hopper, launches):
    a, b = operand(a, forms[0], hopper), operand(b, forms[1], hopper)
    bias = torch.randn(b.shape[-1], device=hopper).half()
    run = matmul.plan(a, b, Epilogue(1, "silu", keep_input=True), False, tile)
    exact = a.double() @ b.double() + bias.double()
    for _ in calls(hopper):
        out, before = run(a, b, bias)
        assert_near(before, exact)
        assert_near(out, torch.nn.functional.silu(exact))
    assert launches[-1] == ("hwsel_matmul_tma" if tile.tma else "hwsel_matmul_join")


@pytest.mark.parametrize("tile", TMA_TILES, ids=["tma", "persistent"])
@pytest.mark.parametrize(("taps", "padding", "dilation"), [((3, 3), (1, 1), (1, 1)), ((1, 2), (0, 3), (1, 2))])
@pytest.mark.parametrize("form", ["plain", "misaligned"])
def test_conv2d(form, taps, padding, dilation, tile, hopper, launches):
    x = operand((3, 7, 9, 128), form, hopper).permute(0, 3, 1, 2)
    weight = operand((72, *taps, 128), "plain", hopper).permute(0, 3, 1, 2)
    bias = torch.randn(72, device=hopper).half()
    problem = conv.describe(x, weight, (1, 1), padding, dilation, 1)
    assert conv.tma.suits(problem)
    run = conv.plan(problem, x, weight, Epilogue(1, "relu"), False, tile)
    exact = TWINS["conv2d"](x.double(), weight.double(), bias.double(), 1, padding, dilation, activation="relu")
    for _ in calls(hopper):
        assert_near(run(x, weight, bias)[0], exact)
    assert set(launches) == {"hwsel_conv2d_tma" if form == "plain" else "hwsel_conv2d"}


def test_every_row_of_a_table_has_a_tile_without_tma():
    rows = [row for kind in tiles.table("sm_90").values() for row in kind]
    assert rows
    assert not [shape for shape, best in rows if best[-1].tma]
