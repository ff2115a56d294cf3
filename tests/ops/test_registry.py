"""What an op may do: give several results, write to an argument, and take new floats on one plan."""

import gc
import weakref

import pytest
import torch

from torch_hwsel._dispatch import cache
from torch_hwsel._dispatch.op import Op
from torch_hwsel._dispatch.registry import register

from .test_integration import CASES, case

triton = pytest.importorskip("triton")
tl = triton.language


@triton.jit
def tally(scaled, shifted, total, x, factor, size):
    i = tl.program_id(0) * 8 + tl.arange(0, 8)
    values = tl.load(x + i, i < size)
    tl.store(scaled + i, values * factor, i < size)
    tl.store(shifted + i, values + size, i < size)
    if tl.program_id(0) == 0:
        tl.store(total, tl.load(total) + size)


@register("_tally(Tensor x, Tensor(a!) total, *, float factor=2.0) -> (Tensor, Tensor)")
class Tally(Op):
    """Scales and shifts a contiguous vector, and adds its length to `total`."""

    x: torch.Tensor
    total: torch.Tensor
    factor: float = 2.0

    def reference(self):
        self.total.add_(self.x.shape[0])
        return self.x * self.factor, self.x + self.x.shape[0]

    def plan(self, builder):
        results, size = [builder.empty(self.x.shape, self.x.dtype) for _ in range(2)], len(self.x)
        builder.launch(tally, -(-size // 8), *results, self.total, self.x, self.factor, size)
        return results

    def allocate(self):
        return torch.empty_like(self.x), torch.empty_like(self.x)

    def saves(self, needs):
        return ()

    def backward(self, ctx):
        of_scaled, of_shifted = (0 if grad is None else grad for grad in ctx.grads)
        return {"x": of_scaled * self.factor + of_shifted}


def test_results_writes_and_gradients(triton_device, launches):
    total = torch.zeros((), device=triton_device)
    for calls, (size, factor) in enumerate([(1, 1.0), (16, 0.5), (21, -3.0)], 1):
        x = torch.randn(size, device=triton_device, requires_grad=True)
        scaled, shifted = torch.ops.hwsel._tally(x, total, factor=factor)
        assert torch.equal(scaled, x * factor) and torch.equal(shifted, x + size)
        assert torch.autograd.grad((scaled + 2 * shifted).sum(), x)[0].tolist() == [factor + 2] * size
        assert total._version == calls
    assert total.item() == 38 and launches == ["tally"] * 3


def test_a_write_to_a_tensor_that_autograd_tracks_is_left_to_the_reference(triton_device, launches):
    leaf = torch.zeros((), device=triton_device, requires_grad=True)
    with pytest.raises(RuntimeError, match="leaf Variable that requires grad"):
        torch.ops.hwsel._tally(torch.ones(3, device=triton_device), leaf)
    assert not launches


def test_vmap_stacks_each_result(triton_device):
    x, totals = torch.randn(2, 5, device=triton_device), torch.zeros(2, device=triton_device)
    scaled, shifted = torch.vmap(lambda *args: torch.ops.hwsel._tally(*args, factor=3.0))(x, totals)
    assert torch.equal(scaled, 3 * x) and torch.equal(shifted, x + 5) and totals.tolist() == [5, 5]


@pytest.mark.slow
def test_a_mutating_op_compiles(triton_device):
    x, total = torch.randn(5, device=triton_device, requires_grad=True), torch.zeros((), device=triton_device)
    assert set(torch.library.opcheck(Tally.overload, (x, total.clone())).values()) == {"SUCCESS"}
    scaled, _ = torch.compile(lambda *args: torch.ops.hwsel._tally(*args), fullgraph=True)(x, total)
    assert torch.equal(scaled, 2 * x) and total.item() == 5


def test_one_plan_serves_every_float_of_a_range(triton_device):
    x = torch.ones(3, device=triton_device)
    assert [torch.ops.hwsel._scale(x, factor)[0].item() for factor in (1.5, 3.0, 2.0**100)] == [1.5, 3, 2**100]
    assert len(cache.DECISIONS) == 1


def test_fields_must_be_the_schemas_arguments():
    with pytest.raises(TypeError, match=r"has the fields \['y'\]"):

        @register("_misnamed(Tensor x) -> Tensor")
        class Misnamed(Op):
            y: torch.Tensor


@pytest.mark.parametrize("name", CASES)
def test_no_plan_or_graph_keeps_an_argument_alive(name, triton_device):
    args, ours, _ = case(name, triton_device, grad=True)
    args = [a.clone() for a in args]
    out = ours(*args)
    out.sum().backward()
    alive = [weakref.ref(a) for a in args]
    del args
    gc.collect()
    assert cache.DECISIONS and out.grad_fn and not any(ref() is not None for ref in alive)
