"""Masks that a graph can do without, those that only look so, and the script's choice of backends."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import torch_hwsel as hw
from torch_hwsel.compiler import values
from torch_hwsel.compiler.backends import BACKENDS
from torch_hwsel.compiler.passes import attention

from .scripts import STEPS, Custom, compare, report, total

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("without_inductor")]
WITH_INDUCTOR = BACKENDS["cpu"]


@pytest.fixture
def calls(monkeypatch):
    """For each attention that is compiled: whether it still has a mask, and whether it is causal."""
    found, choose = [], attention._with_target

    def noting(arguments, node):
        found.append((arguments.get("attn_mask") is not None, bool(arguments.get("is_causal"))))
        return choose(arguments, node)

    monkeypatch.setattr(attention, "_with_target", noting)
    return found


def causal(x):
    positions = torch.arange(3, device=x.device)
    return positions[:, None] >= positions


def changed_in_place(x):
    mask = causal(x)
    mask[2].logical_and_(x[0, :3] > -1)
    return mask


MASKS = {
    "causal": (causal, (False, True)),
    "causal floats": (lambda x: torch.where(causal(x), 0.0, torch.finfo(x.dtype).min)[None, None], (False, True)),
    "hides nothing": (lambda x: torch.ones(1, 3, dtype=torch.bool, device=x.device), (False, False)),
    "a window": (lambda x: causal(x).triu(-1), (True, False)),
    "a soft penalty": (lambda x: torch.where(causal(x), 0.0, -2.0), (True, False)),
    "of the input": (lambda x: causal(x) | (x[:3, :3] > 1.5), (True, False)),
    "random": (lambda x: causal(x) | (torch.rand(3, 3, device=x.device) > 0.9), (True, False)),
    "changed in place": (changed_in_place, (True, False)),
}


def attend(m, x, mask):
    q, k, v = (layer(x).view(1, 3, 2, 8).transpose(1, 2) for layer in (m.a, m.b, m.c))
    return F.scaled_dot_product_attention(q, k, v, mask).sin()


@pytest.mark.parametrize("name", MASKS)
def test_a_mask(name, device, calls):
    make, expected = MASKS[name]
    compare(lambda: Custom(lambda m, x: attend(m, x, make(x))), lambda s: s.steps(4), device)
    assert calls == [expected]


def test_a_mask_that_goes_into_a_checkpoint(device, calls):
    def forward(m, x):
        return checkpoint(attend, m, x, causal(x), use_reentrant=False)

    compare(lambda: Custom(forward), lambda s: s.steps(1), device)
    assert calls == [(False, True)]


def test_transformers_mask_is_found_causal(device, calls):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = transformers.LlamaModel(
        transformers.LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=9, use_cache=False)
    )
    tokens = torch.randint(9, (2, 5), device=device)
    expected = model.to(device)(tokens).last_hidden_state
    for _ in range(STEPS):
        found = hw.compile(model)(tokens).last_hidden_state
    torch.testing.assert_close(found.cpu(), expected.cpu())
    assert calls == [(False, True)] and report(model).kinds[0].route != "eager"


def attends(m, x):
    q, k, v = (layer(x).view(1, 3, 2, 8).transpose(1, 2) for layer in (m.a, m.b, m.c))
    return F.scaled_dot_product_attention(q, k, v, dropout_p=0.25 * x.is_cuda).sin()


def attends_in_a_layer(m, x):
    return m.b(m.layer(m.a(x), x, x, need_weights=False)[0])


@pytest.mark.parametrize("forward", [attends, attends_in_a_layer])
def test_a_script_turns_to_the_math_backend_for_a_second_derivative(forward, device):
    def script(s):
        with sdpa_kernel(SDPBackend.MATH):
            loss = total(s.model(s.batch()))
            assert "Compiled" not in (names := str(values.reached(loss, set()))) and "Replayed" not in names
        (slope,) = torch.autograd.grad(loss, s.model.a.weight, create_graph=True)
        yield torch.autograd.grad(total(slope), s.model.b.weight)

    compare(lambda: Custom(forward, layer=torch.nn.MultiheadAttention(8, 1)), script, device)


def test_inductors_cache_keeps_the_backends_apart(monkeypatch):
    monkeypatch.setitem(BACKENDS, "cpu", WITH_INDUCTOR)
    x = torch.randn(1, 2, 3, 8)

    def runs_flash(backend):
        torch.compiler.reset()
        compiled = hw.compile(lambda x: F.scaled_dot_product_attention(x, x, x) @ x.mT)
        with sdpa_kernel(backend):
            for _ in range(STEPS):
                compiled(x)
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
                compiled(x)
        assert report(compiled).kinds[0].route == "compiled"
        return any("flash" in event.name for event in profile.events())

    assert runs_flash(SDPBackend.FLASH_ATTENTION) and not runs_flash(SDPBackend.MATH)


@pytest.mark.gpu
def test_varying_lengths_need_no_plans_from_cudnn(device):
    if device.type != "cuda":
        pytest.skip("cuDNN is CUDA's")

    def function(x):
        return F.scaled_dot_product_attention(x.sin(), x, x).transpose(1, 2).flatten(2).cos()

    compiled = hw.compile(function)
    batches = [torch.randn(2, 4, length, 64, device=device, dtype=torch.bfloat16) for length in range(65, 78)]
    for x in batches[:-1]:
        compiled(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        found = compiled(batches[-1])
    torch.testing.assert_close(found, function(batches[-1]), rtol=0, atol=0.03)
    names = " ".join(event.name for event in profile.events())
    assert "attention" in names and "cudnn" not in names and torch.backends.cuda.cudnn_sdp_enabled()
