"""Each patch of Dynamo, AOTAutograd and Inductor still acts. Where one cannot be applied, calls run eagerly."""

import logging
import random
import re

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import torch_hwsel as hw
from torch_hwsel._torch_private import patching
from torch_hwsel.compiler import entries
from torch_hwsel.compiler.backends import BACKENDS, cpu

from ..sources import MODULES
from .scripts import STEPS, Custom, Net, compare, report

pytestmark = [pytest.mark.slow, pytest.mark.versions]
SOURCES = "".join(
    path.read_text("utf-8") for name, path in MODULES.items() if re.search("_torch_private.(?!privateuse)", name)
)
TARGETS = sorted(set(re.findall(r'"(torch[\w.]*:[\w.]+)"', SOURCES)))
ON_A_GPU = "torch._inductor.async_compile:maybe_warm_pool"


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def wrapped(x):
    return x


wrapped.__script_if_tracing_wrapper, wrapped.__original_fn = True, lambda x: x


@torch.compiler.config.patch(force_disable_caches=True)
def test_each_patch_is_called(monkeypatch):
    """A function that torch still has, and no longer calls, would be patched in silence."""
    applied, called, wrapping = set(), set(), patching.wrapping

    def noting(target, wrapper):
        applied.add(target)
        return wrapping(target, lambda *args, **kwargs: called.add(target) or wrapper(*args, **kwargs))

    monkeypatch.setattr(patching, "wrapping", noting)
    dice, weight = random.Random(0), torch.ones(4, requires_grad=True)
    optimizer, logger = torch.optim.SGD([weight]), logging.getLogger()

    def missing(x):
        try:
            return {}["key"]
        except KeyError:
            return x

    for function in (
        lambda x: torch.sin(x).cos(),
        lambda x: Twice.apply(x),
        lambda x: x * dice.random(),
        lambda x: checkpoint(torch.sin, x, use_reentrant=True),
        lambda x: (optimizer.param_groups, x)[1],
        lambda x: wrapped(x),
        lambda x: missing(x),
        lambda x: logger.debug("") or x,
        lambda x: x.detach().sin().requires_grad_(),
    ):
        compiled = hw.compile(function)
        for _ in range(STEPS):
            compiled(weight)
    varying = hw.compile(lambda x: x.sin().cos())
    for size in range(2, 2 + STEPS):
        varying(torch.ones(size))
    assert len(applied) > 14 and applied <= set(TARGETS) and applied - called == set()


def test_dynamos_guards_make_their_finalizers_through_the_name_that_we_replace(monkeypatch):
    finalized, replacing = [], patching.replacing

    def noting(target, make):
        if target != "torch._dynamo.guards:weakref":
            return replacing(target, make)
        finalize = (ours := make(None)).finalize
        ours.finalize = lambda *args, **kwargs: finalized.append(1) or finalize(*args, **kwargs)
        return replacing(target, lambda original: ours)

    monkeypatch.setattr(patching, "replacing", noting)
    compare(Net, lambda s: s.steps(1), torch.device("cpu"))
    assert finalized


@torch.compiler.config.patch(force_disable_caches=True)
def test_inductor_asks_for_dropouts_layout(monkeypatch):
    from torch._inductor import lowering

    asked, constrain = [], lowering.constrain_to_fx_strides
    noting = lambda node, *args, **kwargs: asked.append(node.target) or constrain(node, *args, **kwargs)  # noqa: E731
    monkeypatch.setattr(lowering, "constrain_to_fx_strides", noting)
    function = hw.compile(lambda x: torch.native_dropout(x.sin().T, 0.5, True)[0])
    for _ in range(STEPS):
        function(torch.ones(4, 4))
    assert torch.ops.aten.native_dropout.default in asked and callable(patching.find(ON_A_GPU))


@pytest.mark.parametrize(
    "target", [*TARGETS, "torch._dynamo.config:trace_numpy", "torch._functorch.config:donated_buffer"]
)
def test_without_its_target_calls_run_eagerly_and_the_report_says_why(target, monkeypatch, lenient):
    resolve = patching.pkgutil.resolve_name
    monkeypatch.setattr(patching.pkgutil, "resolve_name", lambda name: resolve(name + "_gone" * (name == target)))
    monkeypatch.setitem(BACKENDS, "cpu", cpu.BACKEND._replace(prepare=lambda: patching.find(ON_A_GPU)))
    entries._keep_replicas_eager.cache_clear()
    torch.compiler.reset()
    model, x = hw.compile(Custom(lambda m, x: F.gelu(m.a(x)).sin())), torch.randn(6, 8)
    for _ in range(STEPS):
        assert model(x).equal(model.forward(x))
    found = hw.acceleration().models[-1] if "replicate" in target else report(model)
    assert found.causes[0].kind == "torch_version" and target in found.causes[0].text and not found.compiled_share
