"""The split float32 product: its accuracy on hard data, and how fast_fp32 takes over torch's ops."""

import dataclasses
import math

import pytest
import torch

import torch_hwsel as hw
from torch_hwsel.overrides import matmul, override, switch

from ..conftest import forget

pytest.importorskip("triton")

from hwsel_kernels.matmul import describe, split

from .. import interpreter


@pytest.fixture
def taken(hopper, in_python, monkeypatch):
    """Lets the split take matmuls of any size. Lists the sizes of those that it runs."""
    from hwsel_kernels.runtime.executor import Executor

    runs, run = [], Executor._run

    def counted(self, values):
        for launch in self.plan.launches:
            if launch.kernel is split.kernels.hwsel_split_repair:
                m, n, k, matrices, *_ = next(arg for arg in launch.args if isinstance(arg, tuple))
                runs.append((matrices, m, n, k))
        return run(self, values)

    monkeypatch.setattr(Executor, "_run", counted)
    monkeypatch.setattr(split, "wins", lambda *sizes: True)
    monkeypatch.setattr(switch, "_backends", lambda: [hopper.type.upper()])
    monkeypatch.setattr(matmul, "_SMALLEST_OPERANDS", 1)
    monkeypatch.setattr(matmul, "_SMALLEST_MATMUL", 1)
    yield runs
    hw.fast_fp32(False)


def decades(count, reach, like):
    return 10 ** torch.linspace(-reach, reach, count, device=like.device)[torch.randperm(count)]


def opposed(a, b, reach):
    """Small entries carry the result: A's columns grow as B's rows shrink."""
    scale = 2.0 ** torch.randint(-reach, reach + 1, (len(b),), device=a.device)
    return a * scale, b / scale[:, None]


def one_entry(a, b):
    a[3], b[:, 5] = 0, 0
    a[3, 0], a[3, 1], b[1, 5] = 1.0, 1.2345e-20, 1e20
    return a, b


HARD = {
    "normal": lambda a, b: (a, b),
    "positive": lambda a, b: (a.abs(), b.abs()),
    "scaled rows": lambda a, b: (a * decades(len(a), 30, a)[:, None], b),
    "scaled columns": lambda a, b: (a, b * decades(b.shape[1], 30, b)),
    "huge times tiny": lambda a, b: (a * 1e30, b * 1e-30),
    "tiny gradients": lambda a, b: (a * 1e-34, b),
    "subnormal": lambda a, b: (a * 1e-40, b * 1e20),
    "zero rows": lambda a, b: (a * (torch.arange(len(a), device=a.device) % 2)[:, None], b),
    "softmax": lambda a, b: ((a * 10).softmax(1), b),
    "one entry": one_entry,
    "growing along K": lambda a, b: (a * 8.0 ** (torch.arange(len(b), device=a.device) // 64 % 16), b),
    **{f"opposed 2^{k}": lambda a, b, k=k: opposed(a, b, k) for k in (6, 12, 15, 18, 22, 40, 100)},
}


def sizes(device):
    """The last is narrow, so the product halves A itself."""
    if device.type == "cpu":
        return [(70, 140, 300), (513, 20, 132)]
    return [(1024, 1536, 768), (257, 515, 65536), (2050, 2049, 256), (20001, 130, 644)]


@pytest.mark.parametrize("case", HARD)
def test_error_is_bounded_and_within_twice_torchs(case, hopper, taken):
    for m, n, k in sizes(hopper):
        a, b = HARD[case](torch.randn(m, k, device=hopper), torch.randn(k, n, device=hopper))
        exact, weight = a.double() @ b.double(), a.double().abs() @ b.double().abs()
        ours = torch.ops.hwsel.matmul(a, b)
        assert taken.pop() == (1, m, n, k)
        assert torch.equal(ours, torch.ops.hwsel.matmul(a, b))
        bound = (32 + k / 64 + math.sqrt(k)) * 2**-24  # inside the bound that docs/fast_fp32.md states
        assert ((ours - exact).abs() <= bound * weight + 2**-149).all()
        error, torchs = (((c - exact) / weight.clamp_min(1e-300)).norm() for c in (ours, a @ b))
        assert error <= (1 if case == "normal" else 2) * torchs


def test_matmuls_are_not_shrunk_and_small_integers_stay_exact(hopper, taken, monkeypatch):
    from hwsel_kernels import tuning
    from hwsel_kernels.tuning import target

    expected = 0.0
    if hopper.type == "cpu":  # the interpreter does not truncate, so what makes up for that shows
        table = tuning.of(target.of(hopper))
        table = dataclasses.replace(table, split=table.split._replace(truncation=(expected := 9e-8)))
        monkeypatch.setitem(tuning.FOUND, target.of(hopper), tuning.Found(table, "sm_90"))
    for m, n, k in (sizes(hopper)[0], sizes(hopper)[-1]):
        a, b = torch.randn(m, k, device=hopper), torch.randn(k, n, device=hopper)
        ours, exact = torch.ops.hwsel.matmul(a, b), a.double() @ b.double()
        assert abs(((ours - exact) * exact).sum() / exact.square().sum() - expected) < 3e-8
        a, b = (a * 10).round(), (b * 10).round()
        assert torch.equal(torch.ops.hwsel.matmul(a, b).double(), a.double() @ b.double())


@pytest.mark.parametrize("which", [0, -1], ids=["wide", "narrow"])
def test_nan_and_infinity_land_where_torch_puts_them(which, hopper, taken):
    m, n, k = sizes(hopper)[which]
    a, b = torch.randn(m, k, device=hopper), torch.randn(k, n, device=hopper)
    a[1, 2], a[3, 4], a[5, 6], b[4, 7], b[9, n - 10], a[40, 9] = math.nan, math.inf, -math.inf, 0, math.inf, 0
    a[50], b[:, 15] = 1e30, 1e30
    ours, torchs = torch.ops.hwsel.matmul(a, b), a @ b
    assert taken
    for kind in (torch.isnan, torch.isposinf, torch.isneginf):
        assert torch.equal(kind(ours), kind(torchs))


def products(device, m=130, n=67, k=700):
    def new(*shape):
        return torch.randn(shape, device=device)

    return {
        "mm": (torch.mm, (new(m, k), new(k, n)), {}),
        "transposed": (torch.mm, (new(k, m).T, new(n, k).T), {}),
        "sliced": (torch.mm, (new(m, 2 * k)[:, 1::2], new(k, n + 3)[:, 3:]), {}),
        "negated": (torch.mm, (torch.complex(new(m, k), new(m, k)).conj().imag, new(k, n)), {}),
        "long, transposed": (torch.mm, (new(1300, 8).T, new(1300, 12)), {}),
        "narrow": (torch.baddbmm, (new(9), new(3, 6000 if "cuda" in str(device) else 180, 68), new(3, 68, 9)), {}),
        "long": (torch.mm, (new(4, 5000), new(5000, 9)), {}),
        "long, in rounds": (torch.mm, (new(130, 2100), new(2100, 260)), {}),
        "addmm": (torch.addmm, (new(n), new(m, k), new(k, n)), {}),
        "scaled": (torch.addmm, (new(m, n), new(m, k), new(k, n)), {"alpha": 0.5, "beta": -2}),
        "column bias": (torch.addmm, (new(m, 1), new(m, k), new(k, n)), {}),
        "ignored bias": (torch.addmm, (new(n) * math.nan, new(m, k), new(k, n)), {"beta": 0}),
        "bmm": (torch.bmm, (new(3, m, 90), new(3, n, 90).mT), {}),
        "shared": (torch.bmm, (new(3, m, 90), new(90, n).expand(3, 90, n)), {}),
        "baddbmm": (torch.baddbmm, (new(3, 1, n), new(3, m, 90), new(3, 90, n)), {"alpha": 3}),
    }


@pytest.mark.parametrize("case", products("meta"))
@pytest.mark.parametrize("out_form", [None, "padded"])
def test_torchs_matmuls_are_taken_over_and_given_back(case, out_form, hopper, taken):
    function, args, kwargs = products(hopper)[case]
    before, exact = function(*args, **kwargs), function(*(a.double() for a in args), **kwargs)
    with hw.fast_fp32():
        out = {"out": torch.nn.functional.pad(before * 0, (0, 5))[..., :-5]} if out_form else {}
        ours = function(*args, **kwargs, **out)
    assert ours is out.get("out", ours)
    assert (ours - exact).norm() / exact.norm() < 5e-7
    assert torch.equal(function(*args, **kwargs), before)
    assert len(taken) == 1


def test_a_model_is_taken_over_forward_and_backward(hopper, taken):
    layer, x = (torch.nn.Linear(96, 80, device=hopper), torch.randn(2, 40, 96, device=hopper, requires_grad=True))
    hw.fast_fp32()
    layer(x).square().sum().backward()
    assert len(taken) == 3
    hw.fast_fp32(False)
    torch.testing.assert_close(x.grad, torch.autograd.grad(layer(x).square().sum(), x)[0])
    assert len(taken) == 3


@pytest.mark.parametrize("case", products("meta"))
@pytest.mark.slow
def test_without_room_for_the_split_copies_a_matmul_gives_the_same_bits(case, hopper, taken, monkeypatch):
    function, args, kwargs = products(hopper)[case]
    results = []
    for has_room in (True, False):
        monkeypatch.setattr("hwsel_kernels.runtime.executor.has_room", lambda *sizes, answer=has_room: answer)
        with hw.fast_fp32():
            results.append(function(*args, **kwargs))
    assert len(taken) == 2 and torch.equal(*results)


def test_a_matmul_whose_split_copies_do_not_fit_runs_lean(hopper, taken, monkeypatch):
    from hwsel_kernels.runtime.executor import Executor

    a, b, allocate = torch.randn(70, 90, device=hopper), torch.randn(90, 40, device=hopper), Executor._allocate

    def only_lean(self, args):
        if self.lean:
            raise torch.OutOfMemoryError
        return allocate(self, args)

    monkeypatch.setattr("hwsel_kernels.runtime.executor.has_room", lambda *sizes: True)
    monkeypatch.setattr(Executor, "_allocate", only_lean)
    with hw.fast_fp32():
        ours = a @ b
    assert len(taken) == 1 and (ours - a.double() @ b.double()).abs().max() < 1e-5


GRAMS = {
    "of rows": lambda x: x @ x.mT,
    "of columns": lambda x: x.mT.contiguous().mT @ x.mT.contiguous(),
    "of two copies": lambda x: (x - 1) @ (x - 1).mT.contiguous(),
    "scaled": lambda x: (-2 * x) @ x.mT,
}


@pytest.mark.parametrize("form", GRAMS)
@pytest.mark.parametrize("which", range(3), ids=["wide", "long", "batched"])
@pytest.mark.slow
def test_a_gram_matrix_is_symmetric(form, which, hopper, taken, monkeypatch):
    if hopper.type == "cpu":
        interpreter.multiply_symmetrically(monkeypatch)
    shapes = (
        [(140, 130), (20, 1500), (14, 40, 68)] if hopper.type == "cpu" else [(2050, 1000), (300, 40000), (200, 200, 68)]
    )
    x = torch.randn(shapes[which], device=hopper)
    x[..., 3, :5] *= 1e-12  # a row whose entries may be repaired
    with hw.fast_fp32():
        gram = GRAMS[form](x)
    assert taken and torch.equal(gram, gram.mT)


@pytest.mark.parametrize("which", [0, -1], ids=["wide", "narrow"])
@pytest.mark.slow
def test_a_one_hot_matmul_selects_every_bit(which, hopper, taken):
    m, n, k = sizes(hopper)[which]
    table, picks = torch.randn(k, n, device=hopper) ** 5, torch.randint(k, (m,), device=hopper)
    weights = torch.randn(m, 1, device=hopper)
    one_hot = torch.nn.functional.one_hot(picks, k).float()
    with hw.fast_fp32():
        assert torch.equal(one_hot @ table, table[picks])
        assert torch.equal(table.T @ (one_hot * weights).T, (table[picks] * weights).T)
        table[0, 0] = math.inf  # which reaches the whole column, times zero
        assert not (one_hot @ table)[:, 0].isfinite().any()
    assert len(taken) == 3


def test_sums_of_large_integers_stay_exact(hopper, taken):
    m, n, k = sizes(hopper)[0]
    chosen = (torch.rand(m, k, device=hopper) < 3 / k).float()
    counts = torch.randint(2**20, (k, n), device=hopper).float()
    with hw.fast_fp32():
        assert torch.equal((chosen @ counts).double(), chosen.double() @ counts.double())
    assert taken


def test_linear_fuses_into_the_split(hopper, taken):
    x, weight, bias = (torch.randn(s, device=hopper, requires_grad=True) for s in ((70, 90), (40, 90), (40,)))
    exact = torch.nn.functional.gelu(x.double() @ weight.double().T + bias.double())
    ours = torch.ops.hwsel.linear(x, weight, bias, "gelu")
    for actual, expected in zip(
        *((y, *torch.autograd.grad(y.sum(), (x, weight, bias))) for y in (ours, exact)), strict=True
    ):
        assert (actual - expected).norm() / expected.norm() < 2e-6
    assert len(taken) == 3


def test_what_it_leaves_to_torch(hopper, taken):
    a = torch.randn(64, 64, device=hopper)
    expected = a + a @ a
    with hw.fast_fp32():
        torch.testing.assert_close(torch.addmm(c := a.clone(), a, a, out=c), expected)
        assert torch.mm(a, a, out=a.new_empty(0)).shape == (64, 64)
        with torch.autocast(hopper.type, torch.bfloat16):
            assert (a @ a).dtype == torch.bfloat16
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            torch.mm(a, a[1:])
        with pytest.raises(RuntimeError, match="expand"):
            torch.addmm(a[:2], a[:1], a)
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        torch.mm(a, a)
    assert not taken


def test_any_precision_that_the_program_chose_is_left_to_torch(hopper, taken, monkeypatch):
    monkeypatch.setattr(matmul.private, "matmul_precision", lambda: "bfx9")  # which not every torch lets us set
    with hw.fast_fp32():
        torch.mm(*torch.randn(2, 64, 64, device=hopper))
    assert not taken and override.CHOSEN_PRECISION in hw.acceleration().ops["mm"].reasons


def test_nesting_and_decorating(hopper, taken):
    a = torch.randn(8, 8, device=hopper)

    @hw.fast_fp32()
    def fast():
        a @ a
        with hw.fast_fp32(False):
            a @ a
        a @ a

    a @ a
    assert not taken
    fast()
    a @ a
    assert len(taken) == 2


@pytest.mark.parametrize(("cuda", "replaced"), [("13.0", ["CUDA"]), (None, [])])
def test_it_replaces_the_kernels_of_a_cuda_build_and_never_the_cpus(cuda, replaced, monkeypatch):
    backends = []
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(override.Override, "install", lambda library, backend: backends.append(backend))
    with hw.fast_fp32():
        assert backends == replaced * 8  # four matmuls, each with its out= form


def test_it_changes_nothing_without_triton(hopper, taken, monkeypatch):
    a = torch.randn(64, 64, device=hopper)
    monkeypatch.setenv("HWSEL_KERNELS", "aten")
    forget()
    with hw.fast_fp32():
        inside = a @ a
    assert torch.equal(inside, a @ a) and not taken


def test_the_cards_and_shapes_that_it_takes():
    from hwsel_kernels.tuning.target import Target

    def wins(m, n, k, chip=("sm_90", 132, "NVIDIA H200"), long=False):
        a = torch.empty(k, m, device="meta").T if long else torch.empty(m, k, device="meta")
        return split.wins(Target(*chip, has_tma=True), describe(a, torch.empty(k, n, device="meta")))

    assert (
        wins(8192, 768, 768) and wins(4096, 512, 768) and wins(200_000, 128, 128) and wins(192, 768, 50_000, long=True)
    )
    assert not (wins(64, 256, 256) or wins(1024, 512, 512) or wins(10**6, 8, 512) or wins(128, 128, 200_000, long=True))
    assert not wins(8192, 768, 768, ("sm_90", 78, "NVIDIA H20"))
    assert not wins(8192, 768, 768, ("sm_89", 128, "NVIDIA GeForce RTX 4090"))


@pytest.mark.gpu
def test_compiled_and_captured_without_a_host_sync(hopper, taken):
    a, b = opposed(torch.randn(512, 512, device=hopper), torch.randn(512, 50257, device=hopper), 30)
    with hw.fast_fp32():
        function = torch.compile(lambda a, b: (a @ b).relu())
        function(a, b)  # compiling times products of its own
        taken.clear()
        compiled = function(a, b)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):  # capture fails on any sync
            captured = a @ b
    graph.replay()
    assert len(taken) == 2
    exact = a.double() @ b.double()
    assert (captured - exact).norm() / exact.norm() < 5e-7
    assert (compiled - exact.relu()).norm() / exact.norm() < 5e-7
