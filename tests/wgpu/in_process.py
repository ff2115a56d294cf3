"""Ordinary code on wgpu, in strict mode. test_wgpu.py runs this file in a process of its own."""

import copy
import io
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from torch.nn import functional

import torch_hwsel as hw

from ..children import python
from ..ops.references import assert_near


def test_factories_and_reading_back(device):
    x = torch.tensor([[1.5, -2], [3, 4]], device=device)
    assert type(x) is torch.Tensor and x.device == torch.device("wgpu:0")
    assert repr(x[0]) == "tensor([ 1.5000, -2.0000], device='wgpu:0')"
    assert (x.T.tolist(), x[1, 0].item(), f"{x.sum():.1f}") == ([[1.5, 3], [-2, 4]], 3, "6.5")
    for make in (torch.zeros, torch.ones, torch.eye, torch.arange, lambda n, **k: torch.full((n,), 7, **k)):
        assert torch.equal(make(3, device=device).cpu(), make(3))
    assert x.to("cpu", non_blocking=True).tolist() == x.tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int16, torch.uint8])
def test_in_place_ops_on_views(dtype, device):
    def scribble(x):
        x[1::2, 1:].mul_(3)
        x.T[0].add_(x[:, 2])
        x.diagonal().fill_(9)
        x[x > 40] = 1
        x[[0, 2], 3] = x[4, :2]
        x.view(-1)[3:7].zero_()
        return x.cpu()

    values = torch.arange(35).view(5, 7).to(dtype)
    assert torch.equal(scribble(values.to(device)), scribble(values))


def test_int64_is_exact(device):
    a = torch.tensor([2**62 + 12345, -(2**40) - 3, 7, -7, 2**32, -1])
    b = torch.tensor([3, 2**33 + 1, -2, 2, -(2**31), 2**50])
    for op in (torch.add, torch.sub, torch.mul, torch.floor_divide, torch.remainder, torch.lt, torch.maximum):
        assert torch.equal(op(a.to(device), b.to(device)).cpu(), op(a, b))
    assert a.to(device).sum().item() == a.sum().item()


@pytest.mark.parametrize(
    "name", ["exp", "log", "log1p", "expm1", "sqrt", "rsqrt", "sin", "cos", "tanh", "erf", "sigmoid"]
)
def test_functions_across_their_whole_range(name, device):
    x = torch.cat([torch.logspace(-30, 30, 601), torch.linspace(0, 80, 801), torch.tensor([torch.inf, torch.nan])])
    x = torch.cat([x, -x])
    actual, expected = getattr(torch, name)(x.to(device)).cpu(), getattr(torch, name)(x.double()).float()
    torch.testing.assert_close(
        actual, expected, rtol=5e-6, atol=1e-9 if name in ("sin", "cos") else 1e-37, equal_nan=True
    )


def test_long_sums_and_matmuls(device):
    x = torch.rand(3_000_000)
    assert_near(x.to(device).sum(), x.double().sum())
    assert_near(
        x.to(device)[None, :300_000] @ x.to(device)[:300_000, None],
        x[None, :300_000].double() @ x[:300_000, None].double(),
        slack=5,
    )
    ones = torch.ones(200_000, device=device)
    assert ones.new_zeros(2).index_put_([ones.long()], ones, accumulate=True).tolist() == [0, 200_000]
    assert torch.ones(65536 * 256 + 3, dtype=torch.bool, device=device).sum().item() == 65536 * 256 + 3


def test_random_numbers_follow_the_seed(device):
    def draw():
        torch.manual_seed(5)
        ones = torch.ones(100_000, device=device)
        return [
            torch.rand_like(ones),
            torch.randn_like(ones),
            torch.dropout(ones, 0.25, True),
            torch.randint_like(ones, 2, 6),
        ]

    first = draw()
    assert all(map(torch.equal, first, draw())) and not torch.equal(first[0], torch.rand_like(first[0]))
    moments = [(t.mean().item(), t.var().item()) for t in first]
    assert moments == [pytest.approx(pair, abs=0.02) for pair in ((0.5, 1 / 12), (0, 1), (1, 1 / 3), (3.5, 1.25))]


def tied():
    model = torch.nn.Sequential(torch.nn.Embedding(11, 8), torch.nn.LayerNorm(8), torch.nn.Linear(8, 11))
    model[2].weight = model[0].weight
    model.register_buffer("mask", torch.tensor([True, False, True]))
    return model


@pytest.mark.parametrize("optimizer", [lambda p: torch.optim.SGD(p, 0.1, momentum=0.9), torch.optim.AdamW])
def test_training_tied_weights_from_a_dataloader(optimizer, device):
    def train(model, device):
        step = optimizer(model.parameters())
        for tokens in torch.utils.data.DataLoader(torch.arange(22) % 11, 8, pin_memory=True):
            tokens = tokens.to(device, non_blocking=True)
            step.zero_grad()
            torch.nn.functional.cross_entropy(model(tokens), (tokens + 1) % 11).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            step.step()
        return model[0].weight

    reference = tied()
    model = copy.deepcopy(copy.deepcopy(reference).to(device))
    assert model[2].weight is model[0].weight and model.mask.device == device
    assert_near(train(model, device), train(reference.double(), "cpu"), slack=10)


def test_a_checkpoint_opens_without_this_package(device, tmp_path):
    state = tied().to(device).state_dict()
    torch.save(state, tmp_path / "model.pt")
    script = f"""
import sys
sys.modules["wgpu"] = sys.modules["torch_hwsel"] = None
import torch
state = torch.load({str(tmp_path / "model.pt")!r}, map_location="cpu", weights_only=True)
print(state["2.weight"].tolist(), state["mask"].tolist(), state["2.weight"].is_set_to(state["0.weight"]))
"""
    assert python("-c", script).stdout == f"{state['0.weight'].tolist()} [True, False, True] True\n"
    assert torch.equal(torch.load(tmp_path / "model.pt")["2.bias"], state["2.bias"])
    torch.save(torch.ones(2), saved := io.BytesIO())
    assert torch.load(io.BytesIO(saved.getvalue()), map_location=device).device == device


def test_storages(device):
    assert torch.UntypedStorage(6, device=device).nbytes() == 6 and not torch.UntypedStorage(device="wgpu").nbytes()
    for storage in (torch.UntypedStorage([1, 2], device=device), torch.UntypedStorage([1, 2]).to(device=device)):
        assert storage.device == device and storage.clone().cpu().tolist() == [1, 2]
        assert storage.new().device == device
        storage.byteswap(torch.int16)
        assert storage.tolist() == [2, 1]


def test_pickling(device):
    x = torch.arange(7, device=device)[1:] > 3
    assert torch.equal(pickle.loads(pickle.dumps(x)), x)


@pytest.mark.parametrize("layer", [torch.nn.LSTM, torch.nn.GRU])
def test_recurrent_layers(layer, device):
    model, x, results = layer(3, 5, 2), torch.randn(4, 2, 3), []
    for each, inputs in ((copy.deepcopy(model).to(device), x.to(device)), (model.double(), x.double())):
        out = each(inputs)[0]
        results.append([out, *torch.autograd.grad(out.square().sum(), list(each.parameters()))])
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected, slack=4)


def test_an_op_without_a_kernel_warns_once_is_counted_and_fails_when_strict(device, monkeypatch):
    x = torch.tensor([3.0, 1, 3], device=device)
    with pytest.raises(NotImplementedError, match=r"aten::mode.*HWSEL_WGPU_STRICT"):
        x.mode()
    monkeypatch.setenv("HWSEL_WGPU_STRICT", "0")
    with pytest.warns(hw.HwselWarning, match="aten::mode") as caught:
        assert x.mode().values.item() == x.mode().values.item() == 3
    assert len(caught) == 1 and hw.wgpu.fallback_counts()["aten::mode"] == 2
    assert hw.kernel_for("relu", x.double()) == "aten"


def test_errors_are_clear(device):
    x = torch.ones(4, device=device)
    with pytest.raises(torch.OutOfMemoryError, match=r"4194304 MiB.*limit for one tensor is \d+ bytes"):
        torch.empty(2**40, device=device)
    with pytest.raises(IndexError, match="out of range"):
        x[torch.tensor([4], device=device)].cpu()
    with pytest.raises(RuntimeError, match="one device"):
        x + torch.ones(4)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        x[None] @ x[None]
    assert x.sum().item() == 4


@pytest.mark.parametrize("call", ["write_buffer", "create_buffer"])
def test_a_driver_that_runs_out_of_memory(call, device, monkeypatch):
    import wgpu

    from torch_hwsel.wgpu.driver import runtime

    def refuse(*args, **kwargs):
        raise wgpu.GPUOutOfMemoryError("Not enough memory left.")

    torch.wgpu.empty_cache()
    driver = runtime.of(0)._device
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError, match=r"wgpu:0 .* ran out of memory"):
        patch.setattr(driver.queue if call == "write_buffer" else driver, call, refuse)
        torch.ones(3_456_789).to(device)
    assert torch.ones(3).to(device).sum() == 3


def test_the_released_functions_of_torch_wgpu(device):
    x = torch.ones(1024, device=device)
    torch.wgpu.synchronize(), torch.wgpu.empty_cache()
    assert torch.wgpu.memory_reserved() >= torch.wgpu.memory_allocated() >= x.nbytes
    free, total = torch.accelerator.get_memory_info()
    assert 0 < free < total == hw.device_info(device).total_memory
    assert torch.wgpu.device_count() > torch.wgpu.current_device() == 0


def test_backward_on_another_thread(device):
    x = torch.ones(2, device=device, requires_grad=True)
    thread = threading.Thread(target=lambda: (x * x).sum().backward())
    thread.start()
    thread.join()
    assert x.grad.tolist() == [2, 2]


def test_memory_stays_flat(device):
    model, x = torch.nn.Linear(8, 8).to(device), torch.randn(8, 8, device=device)
    optimizer, reserved = torch.optim.AdamW(model.parameters()), []
    for _ in range(300):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        reserved.append(torch.wgpu.memory_reserved())
    assert reserved[-1] == reserved[10]


def test_uploads_leave_the_process_no_larger(device):
    x, sizes = torch.ones(2**21), []
    for _ in range(100):
        x.to(device)
        sizes.append(psutil.Process().memory_info().rss)
    assert max(sizes) - sizes[0] < 150 << 20
    large = torch.arange(10_000_001, dtype=torch.int32)  # it goes up in pieces
    assert torch.equal(large.to(device).cpu(), large)


@pytest.mark.parametrize("size", [5, 1000])
def test_views_follow_a_resize(size, device):
    x = torch.arange(3.0, device=device)
    view = x[:2]
    assert x.resize_(size)[:3].tolist() == [0, 1, 2]
    x.fill_(7)
    assert view.tolist() == [7, 7]
    view.copy_(torch.tensor([1.0, 2]))
    assert x[:4].tolist() == pickle.loads(pickle.dumps(x))[:4].tolist() == [1, 2, 7, 7]


@pytest.mark.parametrize("index", [-1, 4])
@pytest.mark.parametrize("transposed", [False, True])
def test_ops_that_take_no_index_from_the_end(index, transposed, device):
    x, index = torch.zeros(4, 4, device=device), torch.tensor([index], device=device)
    x, row = x.T if transposed else x, torch.ones(1, 4, device=device)
    for call in (
        lambda: x.index_add_(0, index, row),
        lambda: x.index_copy_(0, index, row),
        lambda: x.index_select(0, index),
        lambda: x.index_reduce_(0, index, row, "amax"),
        lambda: x.gather(0, index[None]),
        lambda: x.scatter_(0, index[None], row),
        lambda: functional.embedding(index, x),
        lambda: functional.embedding_bag(index[None], x),
        lambda: functional.nll_loss(row, index),
        lambda: functional.nll_loss(row[..., None, None], index[None, None]),
        lambda: functional.multi_margin_loss(row, index),
        lambda: functional.max_unpool2d(row.view(2, 2, 1, 1), functional.pad(index, (2, 1)).view(2, 2, 1, 1), 2),
    ):
        with pytest.raises(IndexError):
            call().cpu()
    assert not x.any()


def test_ops_that_take_an_index_from_the_end(device):
    def run(place):
        x, index = torch.arange(6.0, device=place).view(2, 3), torch.tensor([-1], device=place)
        results = [x.index_fill(1, index, 9), x.clone().index_fill_(0, index, x[0, 1]), x.take(index), x[:, index]]
        return [t.tolist() for t in (*results, x.put(index, x[0, :1]), x.take_along_dim(index[None], 1))]

    assert run(device) == run("cpu")


def test_values_that_only_a_kernel_sees_raise(device):
    def made(*values):
        return torch.tensor(values, device=device)

    for call in (
        lambda: functional.binary_cross_entropy(made(1.5), made(1.0)),
        lambda: torch.bernoulli(made(1.5)),
        lambda: functional.binary_cross_entropy(made(0.5), made(-1.0)),
        lambda: made(0.0, 0.0).multinomial(1),
        lambda: made(torch.nan, 1).multinomial(2, True),
        lambda: made(-1.0, 2).multinomial(1),
    ):
        with pytest.raises(RuntimeError, match="probability"):
            call().cpu()
    for call in (
        lambda: made(2, -1).repeat_interleave(made(2, -1)),
        lambda: made(1, 2).masked_scatter(made(True), made(1)),
    ):
        with pytest.raises(RuntimeError, match="count"):
            call().cpu()
    with pytest.raises(RuntimeError, match="standard deviation"):
        torch.normal(0.0, made(-1.0)).cpu()
    for divide in (torch.floor_divide, torch.remainder, torch.fmod, lambda a, b: a.div_(b, rounding_mode="trunc")):
        for zero in (made(1, 0), torch.tensor(0), 0):
            with pytest.raises(RuntimeError, match="ZeroDivisionError"):
                divide(made(4, 5), zero).cpu()


@pytest.mark.parametrize("layer", [torch.nn.Embedding, torch.nn.EmbeddingBag])
def test_indices_may_stay_on_the_cpu(layer, device):
    model = layer(4, 3).to(device)
    model(torch.tensor([[1], [1], [3]])).sum().backward()
    assert model.weight.grad[:, 0].tolist() == [0, 2, 0, 1]


def test_a_repeated_call_replays_its_plan_and_any_other_does_not(device, monkeypatch):
    from torch_hwsel.wgpu.shaders import shader

    x, y = torch.arange(4.0, device=device), torch.ones(4, device=device)
    assert torch.add(x, y, alpha=2).tolist() == [2, 3, 4, 5]
    with monkeypatch.context() as patch:
        patch.setattr(shader, "run", None)
        assert torch.add(y, x, alpha=2).tolist() == [1, 3, 5, 7]
    whole = x.long()
    assert [(whole * n).dtype for n in (1, 1.0, True)] == [torch.int64, torch.float32, torch.int64]
    assert [(1 / (y * zero))[0].item() for zero in (0.0, -0.0)] == [torch.inf, -torch.inf]
    assert [(y * torch.tensor(n))[0].item() for n in (2.0, 3.0)] == [2, 3]
    assert [x[1:].add_(other[:3]).tolist() for other in (y, x)] == [[2, 3, 4], [2, 5, 7]]
    assert [y.clone().copy_(other)[1].item() for other in (x, x._neg_view())] == [2, -2]
    torch.set_default_dtype(torch.float16)
    try:
        assert (whole * 1.0).dtype == torch.float16
    finally:
        torch.set_default_dtype(torch.float32)


def test_threads_share_plans_and_buffers(device):
    def work(number):
        x = torch.full((33,), float(number), device=device)
        return [functional.layer_norm(x * 2, (33,), bias=x).sum().item() for _ in range(100)]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [[33 * number] * 100 for number in range(4)]


def test_a_steady_loop_makes_no_bind_groups(device, monkeypatch):
    """Making one costs as much as a launch. torch resizes empty tensors all the time, which must not drop them."""
    from torch_hwsel.wgpu.driver.native import Binder

    def step():
        x = torch.arange(1000.0, device=device)
        return (torch.eye(40, device=device).tril().sum() + torch.add(x, x, out=x.new_empty(0))[-1]).item()

    step(), step()
    monkeypatch.setattr(Binder, "bind", None)
    assert step() == 40 + 2 * 999


def test_events_and_streams_wait_and_time(device, monkeypatch):
    from torch_hwsel.wgpu.driver import runtime

    x = torch.randn(700, 700, device=device)
    (x @ x).cpu()
    start, end = torch.Event(device, enable_timing=True), torch.wgpu.Event(enable_timing=True)
    with pytest.raises(ValueError, match="recorded"):
        start.elapsed_time(end)
    began = time.perf_counter()
    start.record()
    results = [x @ x for _ in range(6)]
    end.record()
    end.synchronize()
    results[-1].cpu()
    assert 0.5 < start.elapsed_time(end) / ((time.perf_counter() - began) * 1e3) <= 1
    side, current = torch.Stream(device), torch.accelerator.current_stream()
    assert (
        isinstance(side, torch.Stream) and isinstance(start, torch.Event) and torch.Stream("cpu").device.type == "cpu"
    )
    pending = runtime.of(device.index)._commands.pending
    for wait in (side.synchronize, current.query, lambda: side.record_event().synchronize()):
        with side:
            side.wait_stream(current)
            x.add_(1)
        assert pending
        wait()
        assert not pending
