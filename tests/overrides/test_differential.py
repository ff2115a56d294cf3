"""Every override, crossed with torch's features and with awkward values, against the same program with the switch off.

A feature is a little program. It gets the call's function, its arguments and `switch`, which is `hw.accelerate` in one
run and does nothing in the other, and it returns what it computed. What torch itself refuses, we may refuse too.
"""

import contextlib
import functools
import math
import re
import warnings

import pytest
import torch
from torch._ops import get_cached_ops
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import torch_hwsel as hw
from torch_hwsel._dispatch import cache, cpp

from .calls import CALLS

pytest.importorskip("triton")
pytestmark = pytest.mark.slow


def leaves(args):
    return [t for t in args if t.requires_grad]


def upstream(out):
    """The same in both runs, without drawing on the generator."""
    return (
        torch.arange(out.numel(), device=out.device)
        .remainder(1009)
        .float()
        .mul(0.7)
        .cos()
        .view(out.shape)
        .to(out.dtype)
    )


def finish(out, args):
    out.backward(upstream(out))
    return [out, *(t.grad for t in leaves(args))]


def of_first(function, args):
    """The call as a function of its first argument. The others are copied, since it may write to them."""
    return lambda x: function(x, *(t.detach().clone() for t in args[1:]))


def plain(function, args, switch):
    with switch():
        return [*finish(function(*args), args), *args]


def flipped(function, args, switch, forward_on, run=None):
    with switch(forward_on):
        out = run(function, *args) if run else function(*args)
    with switch(not forward_on):
        return finish(out, args)


def checkpointed(function, args, switch, reentrant, forward=contextlib.nullcontext, backward=contextlib.nullcontext):
    with switch():
        with forward():
            out = checkpoint(function, *args, use_reentrant=reentrant)
        with backward():
            return finish(out, args)


def selectively_checkpointed(function, args, switch):
    def policy(context, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if "mm" in op.__name__ else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    with switch():
        return finish(checkpoint(function, *args, use_reentrant=False, context_fn=contexts), args)


@contextlib.contextmanager
def no_memory_for_us():
    from hwsel_kernels.runtime.executor import Executor

    def fail(self, args):
        raise torch.OutOfMemoryError

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Executor, "_allocate", fail)
        patch.setattr(cpp, "take_key", lambda: None)  # C++ would allocate for itself.
        cache.clear()
        yield


def compiled(function, args, switch):
    with switch():  # Inductor takes long on the CPU, and there it calls none of the ops that it would on a GPU
        backend = "inductor" if args[0].is_cuda else "aot_eager"
        return finish(torch.compile(function, backend=backend, fullgraph=True)(*args), args)


def compiled_again_once_off(function, args, switch):
    with switch():
        torch.compile(function, backend="aot_eager")(*args)
    torch.compiler.reset()
    return finish(torch.compile(function, backend="aot_eager")(*args), args)


def exported(function, args, switch):
    class Program(torch.nn.Module):
        def forward(self, *args):
            return function(*args)

    with switch():
        program = torch.export.export(Program(), tuple(t.detach() for t in args))
        forms = program, program.run_decompositions({}), program.run_decompositions()
        return [*(str(form.graph) for form in forms), program.module()(*args)]


def traced(function, args, switch):
    with switch():
        graphs = [make_fx(lambda *t: function(*t), tracing_mode=mode)(*args).graph for mode in ("real", "symbolic")]
    return [str(graph) for graph in graphs]


def under_a_dispatch_mode(function, args, switch):
    seen = []

    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(str(op))
            return op(*args, **kwargs or {})

    with switch(), Listing():
        return [*finish(function(*args), args), seen]


def with_a_default_device_and_dtype(function, args, switch):
    torch.set_default_dtype(torch.float64)
    try:
        with switch(), args[0].device:
            return finish(function(*args), args)
    finally:
        torch.set_default_dtype(torch.float32)


def func_grad(function, args, switch):
    with switch():
        out, pull = torch.func.vjp(of_first(function, args), args[0])
        return [out, *pull(upstream(out))]


def func_vmap(function, args, switch):
    with switch():
        return [torch.vmap(of_first(function, args), randomness="same")(torch.stack([args[0], -args[0]]).detach())]


def hessian_vector_product(function, args, switch):
    def loss(x):
        out = of_first(function, args)(x).float()
        return (out * upstream(out)).square().sum() / out.numel() ** 0.5

    x = args[0].detach()
    with switch():
        return list(torch.func.jvp(torch.func.grad(loss), (x,), (upstream(x),)))


def forward_mode(function, args, switch):
    with switch(), forward_ad.dual_level():
        return list(forward_ad.unpack_dual(function(forward_ad.make_dual(args[0], upstream(args[0])), *args[1:])))


def second_derivative(function, args, switch):
    with switch():
        out = function(*args)
        firsts = torch.autograd.grad(out, leaves(args), upstream(out) * out, create_graph=True)
        return [*firsts, torch.autograd.grad(firsts[0], args[0], upstream(args[0]))[0].contiguous()]


def batched_gradients(function, args, switch):
    with switch():
        out = function(*args)
        return list(
            torch.autograd.grad(out, args[0], torch.stack([upstream(out), out.detach()]), is_grads_batched=True)
        )


def two_backwards(function, args, switch):
    with switch():
        out = function(*args)
        out.sum().backward(retain_graph=True)
        return finish(out, args)


def under_autocast(function, args, switch):
    with switch():
        with torch.autocast(args[0].device.type, torch.bfloat16):
            out = function(*args)
        return finish(out, args)


def in_inference_mode(function, args, switch):
    with switch(), torch.inference_mode():
        return [function(*(t.clone() for t in args))]


def edited(function, args, switch, which):
    """One tensor is changed in place between the forward and the backward."""
    copies = [t.clone() for t in args]
    with switch():
        out = function(*copies)
        changed = [*copies, out][which]
        changed.mul_(0.5) if changed is out else changed.detach().zero_()
        return finish(out, args)


def with_hooks(function, args, switch):
    saved = []

    def pack(tensor):
        saved.append((tensor.shape, tensor.dtype, tensor.device))
        return tensor.detach()

    args[0].register_hook(lambda grad: grad * 2)
    with switch():
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            out = function(*args)
        return [*finish(out, args), saved]


def deterministic(function, args, switch):
    """That mode also fills each new tensor with NaN, which shows any that we read before we write it."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        return plain(function, args, switch)
    finally:
        torch.use_deterministic_algorithms(False)


def with_values(function, args, switch, change):
    with torch.no_grad():
        change(args[0])
    with switch():
        return finish(function(*args), args)


def with_a_layout(function, args, switch, view):
    with switch():
        return finish(function(*(view(t) if t.requires_grad and t.dim() > 1 else t for t in args)), args)


def misaligned(t):
    return torch.cat([t.new_zeros(4), t.flatten()])[4:].view(t.shape)


bind, counting = functools.partial, functools.partial(FlopCounterMode, display=False)
FEATURES = {
    "plain": plain,
    "switched off before the backward": bind(flipped, forward_on=True),
    "switched on before the backward": bind(flipped, forward_on=False),
    "selective checkpoint": selectively_checkpointed,
    "compile": compiled,
    "compile, and again once off": compiled_again_once_off,
    "export": exported,
    "make_fx": traced,
    "dispatch mode": under_a_dispatch_mode,
    "default device and dtype": with_a_default_device_and_dtype,
    "func.vjp": func_grad,
    "func.vmap": func_vmap,
    "hessian-vector product": hessian_vector_product,
    "forward mode": forward_mode,
    "second derivative": second_derivative,
    "batched gradients": batched_gradients,
    "two backwards": two_backwards,
    "autocast": under_autocast,
    "inference mode": in_inference_mode,
    "first argument edited": bind(edited, which=0),
    "last argument edited": bind(edited, which=-2),
    "result edited": bind(edited, which=-1),
    "hooks": with_hooks,
    "deterministic": deterministic,
    "transposed": bind(with_a_layout, view=lambda t: t.transpose(0, -2).contiguous().transpose(0, -2)),
    "offset": bind(with_a_layout, view=misaligned),
    "zeros": bind(with_values, change=lambda x: x.zero_()),
    "a blank start": bind(with_values, change=lambda x: x.add_(3)[0].zero_()),
    "tiny": bind(with_values, change=lambda x: x.mul_(torch.finfo(x.dtype).tiny ** 0.4)),
    "a NaN": bind(with_values, change=lambda x: x.view(-1)[-1].fill_(math.nan)),
}
for kind, reentrant in (("reentrant checkpoint", True), ("checkpoint", False)):
    run = bind(checkpoint, use_reentrant=reentrant)
    FEATURES |= {
        f"{kind}, switched off": bind(flipped, forward_on=True, run=run),
        f"{kind}, switched on": bind(flipped, forward_on=False, run=run),
        f"{kind}, forward under a mode": bind(checkpointed, reentrant=reentrant, forward=counting),
        f"{kind}, memory runs out": bind(checkpointed, reentrant=reentrant, backward=no_memory_for_us),
    }
# These must reach the override, or the comparison says nothing about it.
TAKEN = {
    "plain",
    "switched off before the backward",
    "two backwards",
    "inference mode",
    "reentrant checkpoint, switched on",
}
TORCHS_REFUSALS = "modified by an inplace|forward AD with|derivative for|same randomness|a batched tensor|wrong shape"


def outcome(feature, call, device, switch):
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        results = FEATURES[feature](call.function, call.arguments(device), switch)
    return [*results, torch.rand(3, device=device)]  # later random numbers are the same too


def forget_tracing():
    """So that the run with the switch on traces for itself."""
    torch.compiler.reset()
    for op in get_cached_ops():
        op._dispatch_cache.clear()


def assert_same(ours, torchs, tolerance):
    if not isinstance(torchs, torch.Tensor):
        assert ours == torchs
        return
    assert (ours.shape, ours.dtype, ours.requires_grad) == (torchs.shape, torchs.dtype, torchs.requires_grad)
    alike = all(n == 1 or a == b for n, a, b in zip(ours.shape, ours.stride(), torchs.stride(), strict=True))
    assert alike or (ours.is_contiguous() and torchs.mT.is_contiguous())  # as the math backend's gradient of the key
    finite = torchs.isfinite()
    assert not (finite & ~ours.isfinite()).any()
    assert ours.isfinite().all() == finite.all()  # how far a NaN spreads depends on a kernel's tiles
    ours, torchs = ours.detach().double()[finite], torchs.detach().double()[finite]
    assert (ours - torchs).norm() <= tolerance * torchs.norm() + 1e-30


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("name", CALLS)
def test_the_switch_changes_nothing(name, feature, device, taken):
    call = CALLS[name]
    forget_tracing()
    try:
        expected = outcome(feature, call, device, lambda on=True: contextlib.nullcontext())
    except RuntimeError as error:
        if not re.search(TORCHS_REFUSALS, str(error)):
            raise
        pytest.skip(f"torch itself refuses: {error!r:.80}")
    tolerance = 2e-2 if feature == "autocast" else 2e-3 if call.dtype != torch.float32 else 2e-5
    forget_tracing()
    for _ in range(1 if device.type == "cpu" else 2):  # The second time, every decision is cached.
        for ours, torchs in zip(outcome(feature, call, device, hw.accelerate), expected, strict=True):
            assert_same(ours, torchs, tolerance)
    if feature in TAKEN:
        assert call.op in taken(), hw.acceleration()


def test_every_override_has_a_call():
    from torch_hwsel.overrides import matmul, switch

    overrides = [*matmul.overrides(True, True), *(o for table in switch._TABLES.values() for o in table)]
    names = {o.overload.partition(".")[0].removeprefix("native_").removeprefix("cudnn_") for o in overrides}
    # bmm is the backward of baddbmm.
    assert {name.removesuffix("_backward") for name in names} == {"bmm", *(call.op for call in CALLS.values())}
