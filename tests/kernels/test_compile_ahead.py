import collections
import re

import pytest

from ..children import python
from ..sources import KERNELS

pytest.importorskip("triton")

from .compile_ahead import SHARED_MEMORY

TMA = {name for name in KERNELS if "_tma" in name}
SPLIT = {name for name in KERNELS if re.search("_split_", name)}
ATTENTION = {name for name in KERNELS if name.startswith("hwsel_attention")}
PRODUCTS = {name for name in KERNELS if re.search("matmul|conv2d|head|experts|_attention", name)}


def compiled(arch, *job):
    """The names of the kernels that `job` compiles, each of which must fit."""
    done = python("-m", "tests.kernels.compile_ahead", arch, *job, timeout=1800)
    kernels = [line.split() for line in done.stdout.splitlines()]
    assert not [kernel for kernel in kernels if int(kernel[1]) > SHARED_MEMORY[arch] * 1024]
    assert "fusion" not in done.stderr
    return [name for name, _ in kernels]


@pytest.mark.slow
@pytest.mark.parametrize(
    "arch", [pytest.param(arch, marks=[pytest.mark.versions] * (arch == "sm_90")) for arch in SHARED_MEMORY]
)
def test_each_kernel_compiles(arch):
    absent = {"sm_75": SPLIT | ATTENTION | PRODUCTS, "sm_80": TMA, "sm_86": TMA}.get(arch, set())
    absent = TMA | SPLIT if arch.startswith("gfx") else absent
    assert set(compiled(arch, "each_kernel")) == KERNELS - absent


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_90", "gfx942"])
def test_attentions_other_tiles_fit(arch):
    assert set(compiled(arch, "narrow_attention")) == ATTENTION


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "shard"),
    [(arch, f"{i}/{n}") for arch in SHARED_MEMORY for n in [{"sm_90": 4, "sm_75": 0}.get(arch, 1)] for i in range(n)],
)
def test_every_shipped_tile_compiles_within_shared_memory(arch, shard):
    assert {"hwsel_matmul", "hwsel_conv2d"} <= set(compiled(arch, "shipped_tiles", shard))


@pytest.mark.slow
def test_sizes_given_at_the_call_compile_nothing_new():
    counts = collections.Counter(compiled("sm_90", "many_sizes"))
    assert {"hwsel_eml_forest", "hwsel_layer_norm", "hwsel_norm", "hwsel_cross_entropy", *ATTENTION} <= counts.keys()
    assert counts["hwsel_split_join"] == 1
    # These have a form for the forward and one for the backward, or a lean one, or one for a square result.
    names = "hwsel_attention_split", "hwsel_attention", "hwsel_norm_sums", "hwsel_split_operands", "hwsel_split_repair"
    forms = dict.fromkeys([*names, "hwsel_split_matmul"], 2)
    # Those that read a mask have each form twice, since they load it in vectors if its rows are aligned.
    for name in ("hwsel_attention", "hwsel_attention_query_gradient", "hwsel_attention_key_gradients"):
        forms[name] = 2 * forms.get(name, 1)
    assert {name: n for name, n in counts.items() if n > 1} == forms
