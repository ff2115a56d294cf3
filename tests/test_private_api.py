"""Fails when torch or Triton moves something private that the `_private` modules use."""

import inspect

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from torch_hwsel import _torch_private as private
from torch_hwsel._torch_private import privateuse as bridge


def test_switches_are_seen():
    assert not private.forward_ad_active() and not private.functorch_active() and not private.matmul_allows_tf32()
    with forward_ad.dual_level():
        assert private.forward_ad_active()
    assert torch.vmap(lambda x: x + private.functorch_active())(torch.zeros(1)).item() == 1
    torch.set_float32_matmul_precision("high")
    try:
        assert private.matmul_allows_tf32()
    finally:
        torch.set_float32_matmul_precision("highest")
    assert not private.matmul_allows_tf32() and not private.conv_allows_tf32()
    torch.backends.cudnn.conv.fp32_precision = "tf32"
    assert private.conv_allows_tf32()


def test_key_sets():
    keys = torch._C._dispatch_keys(torch.ones(1)).remove(torch._C.DispatchKey.ADInplaceOrView)
    assert private.goes_straight_to_backend(keys)
    assert not private.goes_straight_to_backend(keys.add(torch._C.DispatchKey.Python))


def test_the_key_sees_each_precision_switch(monkeypatch):
    seen = {private.precision_switches()}
    for switches in (torch.backends.cuda.matmul, torch.backends.cudnn.conv):
        switches.fp32_precision = "tf32"
        seen.add(private.precision_switches())
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    assert len(seen | {private.precision_switches()}) == 4


def test_schemas_and_transforms():
    arguments = private.parse_schema(
        "op(Tensor(a!)? x, SymInt[] shape, *, Scalar alpha=1, float p=0.5) -> ()"
    ).arguments
    assert [(a.name, str(a.type), a.is_write, a.kwarg_only) for a in arguments] == [
        ("x", "Optional[Tensor]", True, False),
        ("shape", "List[int]", False, False),
        ("alpha", "number", False, True),
        ("p", "float", False, True),
    ]

    def reads_a_new_tensor(x):
        with private.outside_transforms():
            number = torch.ones(1).numpy().item()
        return x * number

    assert torch.func.grad(reads_a_new_tensor)(torch.zeros(())) == 1


def test_what_graphs_need_of_memory():
    x = torch.arange(4.0)
    alias = torch.empty(0).set_(private.storage_at(x.data_ptr() + 4, x.device, 8), 0, (2,), (1,))
    x.add_(1)
    assert alias.tolist() == [2, 3] and private.versions([x, alias.clone()]) == [1, 0]
    odd = torch.tensor([-0.0, torch.inf, 1e-45])
    for original, copy in zip([x, odd], private.clone_all([x, odd]), strict=True):
        assert copy.data_ptr() != original.data_ptr() and copy.view(torch.int32).equal(original.view(torch.int32))
    torch._dynamo.mark_static_address(x)
    assert private.has_fixed_address(x) and not private.has_fixed_address(odd)
    assert private.cudnn_is_deterministic() is torch.backends.cudnn.deterministic


def test_symbolic_sizes_are_read_without_a_guard():
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    sizes = ShapeEnv()
    fake = FakeTensorMode(shape_env=sizes).from_tensor(torch.ones(5, 3).T, static_shapes=False)
    concrete = private.concrete(fake)
    assert [type(n) for n in concrete.shape] == [int, int] and (concrete.shape, concrete.stride()) == ((3, 5), (1, 3))
    with private.in_mode_of(fake), private.without_fakes():
        assert type(torch.empty(2)) is torch.Tensor
    assert not sizes.guards and not private.is_constant(fake.shape[0])
    assert fake.shape[0] == 3 and private.is_constant(fake.shape[0])


def test_inductors_waits_are_put_off(monkeypatch):
    from torch._inductor import async_compile

    waited = []
    assert list(inspect.signature(async_compile.AsyncCompile.wait).parameters) == ["self", "scope"]
    monkeypatch.setattr(async_compile.AsyncCompile, "wait", lambda self, scope: waited.append(scope))
    with private.overlapping_compiles() as waits:
        async_compile.AsyncCompile().wait("first")
    assert not waited
    waits.pop()()
    assert waited == ["first"] and callable(async_compile.maybe_warm_pool)


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build, though no GPU")
def test_what_captures_need_of_cuda():
    for name in ("getCurrentRawStream", "synchronize", "emptyCache", "endAllocateToPool", "releasePool"):
        assert callable(getattr(torch._C, f"_cuda_{name}"))


def test_what_the_bridge_needs():
    from torch.utils.backend_registration import _setup_privateuseone_for_python_backend as setup

    assert list(inspect.signature(setup).parameters)[:4] == ["rename", "backend_module", "hook", "device_guard"]
    assert list(inspect.signature(torch._tensor_str._tensor_str).parameters)[1] == "indent"
    assert bridge.slot_owner() is None
    assert torch.ops.aten.native_layer_norm_backward.default in bridge.decompositions()
    asked = "synchronizeDevice isAllocatorInitialized emptyCache getDeviceStats resetPeakStats getDeviceIndex".split()
    callers = inspect.getsource(torch.accelerator) + inspect.getsource(torch.accelerator.memory)
    assert all(f"torch._C._accelerator_{name}(" in callers for name in asked)
    assert list(inspect.signature(torch._TorchCompileInductorWrapper.__call__).parameters)[1:3] == ["model_", "inputs_"]
    assert bridge.composed(torch.ops.aten.square.default, torch.tensor(3)) == 9
    assert bridge.is_plain() and not bridge.is_plain(torch.ones(1))
    with FlopCounterMode(display=False):
        assert not bridge.is_plain()
    assert private.op_schema(torch.ops.aten.add.out).arguments[-1].is_out


def test_tritons_hash():
    """tests/kernels/on_fake_cuda.py pins what the launcher reads of a compiled kernel."""
    pytest.importorskip("triton")
    from hwsel_kernels.runtime import _private

    _private.hash_triton()
    assert _private.cache.triton_key.cache_info().currsize == 1


@pytest.mark.gpu
def test_cuda_queries():
    x = torch.ones(1, device="cuda:0")
    assert private.cuda_arch_flags() == torch.cuda.get_arch_list() and private.cuda_has_context(0)
    assert private.initialised_cuda_devices()[0].name == torch.cuda.get_device_name(x.device)
