"""eml and its forests, against mpmath and against torch's autograd on the written-out expression."""

import io
import math

import mpmath
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_hwsel as hw
from torch_hwsel._dispatch import cache
from torch_hwsel.eml import Forest, program

from ..ops.references import DTYPES, assert_near

hwsel = torch.ops.hwsel
LN = "eml(1, eml(eml(1, x0), 1))"


def in_torch(x, y):
    """Not by clamp alone, whose slope exactly at a bound depends on the version of torch."""
    x, y = torch.where(x.abs() <= 50, x, x.detach().clamp(-50, 50)), torch.where(y >= 1e-12, y, y.detach().clamp(1e-12))
    return x.exp() - y.log()


def in_mpmath(x, y):
    return mpmath.exp(min(max(x, -50), 50)) - mpmath.log(max(y, mpmath.mpf(1e-12)))


def by_mpmath(expression, row, wobble=0):
    """Python reads the printed text, so this shares nothing with the parser or the kernels."""
    steps = iter(range(10**6))

    def eml(x, y):  # `wobble` moves each operand as rounding might, to find how much that can matter
        x, y = (v * (1 + wobble * math.sin(next(steps) ** 2 + wobble * 1e20)) for v in (x, y))
        return in_mpmath(mpmath.mpf(x), mpmath.mpf(y)) + wobble * math.cos(next(steps)) * (1 + mpmath.exp(min(x, 50)))

    with mpmath.workdps(40):
        return float(eval(expression, {"eml": eml, **{f"x{j}": value for j, value in enumerate(row)}}))


def by_autograd(forest, x):
    constants = forest.constants.detach().cpu().double().requires_grad_()
    x, leaves, stack = x.cpu().double(), iter(constants), []
    for token in forest.program.tolist():
        if token == -1:
            stack[-2:] = [in_torch(*stack[-2:])]
        else:
            stack.append(next(leaves).expand(len(x)) if token == -2 else x[:, token])
    return torch.stack(stack), constants


def floats(place):
    return [torch.float32] + [torch.float64] * (place.device.type in ("cpu", "cuda"))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_pointwise_values_and_gradients_at_the_guards(dtype, place):
    x = torch.tensor([-60, -50, -1, 0, 1, 9.5, 50, 60, math.inf, -math.inf, math.nan], dtype=dtype)
    y = torch.tensor([-1, 0, 1e-13, 1e-11, 0.5, 1, 3, 1e4, math.inf, math.nan], dtype=dtype)
    pairs = [t.contiguous() for t in torch.broadcast_tensors(x[:, None], y)]
    ours = [t.to(place.device, copy=True).requires_grad_() for t in pairs]
    exact = [t.double().requires_grad_() for t in pairs]
    assert hw.kernel_for("eml", *ours) == place.kernel
    results = [
        (out, *torch.autograd.grad(out.sum(), args))
        for out, args in ((hwsel.eml(*ours), ours), (in_torch(*exact), exact))
    ]
    for actual, expected in zip(*results, strict=True):
        rtol = 5e-6 if dtype == torch.float32 else 2 * torch.finfo(dtype).eps
        torch.testing.assert_close(actual.cpu(), expected.to(dtype), rtol=rtol, atol=1e-7, equal_nan=True)


def test_identities(place):
    x = torch.linspace(0.1, 5, 300)[:, None]
    forest = Forest.parse(["eml(x0, 1)", "eml(1, 1)", LN, "x0", "2.5"]).to(place.device)
    args = (forest.program, forest.offsets, forest.constants, x.to(place.device))
    assert hw.kernel_for("eml_forest", *args) == hw.kernel_for("eml_forest_mse", *args, args[3]) == place.kernel
    expected = torch.cat([x.exp(), torch.full_like(x, math.e), x.log(), x, torch.full_like(x, 2.5)], 1).T
    torch.testing.assert_close(forest(args[3]).cpu(), expected, rtol=2e-6, atol=2e-6)


@pytest.mark.parametrize(("seed", "depth"), [(0, 3), (1, 6), (2, 10)])
def test_random_forests_match_mpmath(seed, depth, place):
    rows = torch.tensor([[0.5, 2.0], [-1.25, 0.75], [60.0, 0.0], [-60.0, 1e-13], [50.0, 3.0]])
    for dtype in floats(place):
        forest = Forest.random(12, 2, depth, generator=torch.Generator().manual_seed(seed)).double()
        texts, tight, eps = forest.expressions(), 0, torch.finfo(dtype).eps
        actual = forest.to(place.device, dtype)(rows.to(place.device, dtype)).tolist()
        for expression, values in zip(texts, actual, strict=True):
            for row, value in zip(rows.tolist(), values, strict=True):
                exact = by_mpmath(expression, row)
                spread = max(abs(by_mpmath(expression, row, k * eps) - exact) for k in (4, -5, 6, -7))
                assert abs(value - exact) <= 4 * spread + 4 * eps * abs(exact)
                tight += spread <= 1000 * eps * max(abs(exact), 1)
        assert tight >= 45  # of 60: the bound above means something


def tame(depth):
    """A full tree whose values stay moderate, so that float32 gradients can be compared."""
    return "x1" if depth == 0 else f"eml(eml(-0.5, eml({tame(depth - 1)}, 0.5)), eml(0.75, {tame(depth - 1)}))"


@pytest.mark.parametrize("rows", [1, 300])
def test_gradients_match_autograd(rows, place):
    trees = [tame(4), LN, "eml(x0, x1)", "0.5", "x1", "eml(60, -1)", "eml(eml(5, 1), eml(-3, 9))", "eml(0.5, 2)"]
    for dtype in floats(place):
        forest = Forest.parse(trees, dtype=dtype).to(place.device)
        x, y = (torch.rand(2, rows).T + 0.5).to(dtype), torch.randn(rows).to(dtype)
        values, constants = by_autograd(forest, x)
        keep = torch.tensor([1, 1, 1, 1, 1, 0, 0, 1.0], dtype=torch.float64)  # the guarded trees' values dwarf the rest
        for ours, exact in (
            (forest(x.to(place.device)), values),
            (forest.mse(x.to(place.device), y.to(place.device)), (values - y).square().mean(1)),
        ):
            assert_near(ours.cpu()[keep > 0], exact[keep > 0], slack=4)
            grad = torch.rand(ours.shape).to(dtype)
            (actual,) = torch.autograd.grad(ours, forest.constants, grad.to(place.device))
            assert_near(actual, torch.autograd.grad(exact, constants, grad.double(), retain_graph=True)[0], slack=10)


def test_a_full_tree_of_depth_ten(place):
    dtype = floats(place)[-1]
    forest, x = Forest.random(1, 2, 10, full=True, dtype=dtype), torch.rand(3, 2, dtype=dtype) + 0.5
    assert (forest.program == -1).sum() == 1023
    assert_near(forest.to(place.device)(x.to(place.device)), by_autograd(forest, x)[0], slack=100)


def test_gradcheck(place):
    if torch.float64 not in floats(place):
        pytest.skip("needs float64")
    forest = Forest.parse([tame(1), LN], dtype=torch.float64).to(place.device)
    x, y = (torch.rand(shape, dtype=torch.float64, device=place.device) + 0.5 for shape in ((3, 2), (3,)))
    assert torch.autograd.gradcheck(hwsel.eml, (x.clone().requires_grad_(), y[:, None].clone().requires_grad_()))
    for op, data in ((hwsel.eml_forest, [x]), (hwsel.eml_forest_mse, [x, y])):
        assert torch.autograd.gradcheck(op, (forest.program, forest.offsets, forest.constants, *data), fast_mode=True)


@pytest.mark.slow
def test_opcheck(place):
    if place.kernel == "wgsl":
        pytest.skip("the wgpu bridge runs eagerly")
    forest = Forest.parse([LN, "eml(x1, 2)"]).to(place.device)
    x, parts = torch.rand(5, 2, device=place.device) + 0.5, (forest.program, forest.offsets, forest.constants)
    for op, args in (
        (hwsel.eml, (x.clone().requires_grad_(), x[0].clone().requires_grad_())),
        (hwsel.eml_forest, (*parts, x)),
        (hwsel.eml_forest_mse, (*parts, x, x[:, 0].clone())),
    ):
        assert set(torch.library.opcheck(op.default, args).values()) == {"SUCCESS"}


def test_a_tree_that_overflows_spoils_only_itself(place):
    x = torch.rand(7, 1).to(place.device) + 0.5
    mixed, alone = Forest.parse(["eml(eml(49, 1), 2)", LN, "eml(nan, x0)"]), Forest.parse(LN)
    losses = [forest.to(place.device).mse(x, x) for forest in (mixed, alone)]
    for loss in losses:
        loss.sum().backward()
    assert losses[0][0].isinf() and losses[0][2].isnan() and losses[0][1] == losses[1][0]
    assert_near(mixed.constants.grad[3:6], alone.constants.grad.cpu().double())


def test_empty_and_half_inputs(place):
    forest = Forest.parse(LN).to(place.device)
    assert forest(torch.ones(0, 1, device=place.device)).shape == (1, 0)
    assert Forest().to(place.device)(torch.ones(3, 1, device=place.device)).shape == (0, 3)
    out = forest.half()(torch.full((1, 1), 1.01, device=place.device, dtype=torch.float16))
    assert out.dtype == torch.float16 and out.item() == pytest.approx(math.log(1.009765625), rel=1e-3)


def test_a_changed_program_is_read_again(place):
    forest, x = Forest.parse("eml(x0, 1)").to(place.device), torch.tensor([[0.0, 1.0]], device=place.device)
    assert forest(x).item() == 1
    forest.program[0] = 1
    assert forest(x).item() == pytest.approx(math.e)


def test_a_change_that_autograd_cannot_see_counts_wherever_it_is(place):
    forest = Forest.parse("\n".join(["x0", "eml(x0, 1)"] * 200)).to(place.device)
    x = torch.tensor([[0.0, 1.0]], device=place.device)
    assert forest(x)[-2:].flatten().tolist() == [0, 1]
    forest.program.data[-3] = 1
    assert forest(x)[-2:].flatten().tolist() == pytest.approx([0, math.e])
    forest.offsets.data[-2] += 1
    with pytest.raises(ValueError, match="tree 398 is not one whole"):
        forest(x)


@pytest.mark.parametrize(
    ("tokens", "offsets", "count", "words"),
    [
        ([0, -1], [0, 2], 0, "tree 0 is not one whole"),
        ([0, 0, 0], [0, 1, 3], 0, "tree 1 is not one whole"),
        ([-1, 0, 0], [0, 3], 0, "not one whole"),
        ([0], [0, 5], 0, "offsets"),
        ([0], [], 0, "offsets"),
        ([0, 0], [0, 2, 1, 2], 0, "offsets"),
        ([-7], [0, 1], 0, "token 0 is -7"),
        ([-2], [0, 1], 0, "reads 1 constants"),
        ([2], [0, 1], 0, "reads x2, but the data has only 2"),
        ([0] + [0, -1] * 65, [0, 131], 0, "limit of 64"),
    ],
)
def test_malformed_programs(tokens, offsets, count, words, place):
    args = [torch.tensor(part, dtype=torch.int32, device=place.device) for part in (tokens, offsets)]
    with pytest.raises((ValueError, RuntimeError), match=words):
        hwsel.eml_forest(*args, torch.ones(count, device=place.device), torch.ones(3, 2, device=place.device))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("eml(x0 1)", "column 8: expected a comma"),
        ("eml(x0, 1", "column 10: expected a closing bracket, at the end"),
        ("eml(x0, y)", "column 9: expected eml"),
        ("eml(1,5, x0)", "column 8: expected a closing"),
        ("eml(x0, 1e39)", "column 9: too large for torch.float32"),
        ("-1e999", "column 1: too large"),
        ("x0 x1", "column 4: expected the end"),
        ("", "column 1"),
        ("eml(" * 10**6, "column 257: past the limit of 64"),
    ],
    ids=range(9),
)
def test_syntax_errors_give_their_position(text, words):
    with pytest.raises(ValueError, match=f"tree 1, {words}"):
        Forest.parse(["x0", text])


@given(st.integers(0, 1000), st.integers(0, 12), st.sampled_from([torch.float32, torch.float64]))
def test_text_and_state_dicts_round_trip(seed, depth, dtype):
    forest = Forest.random(5, 3, depth, generator=torch.Generator().manual_seed(seed), dtype=dtype)
    torch.save(forest.state_dict(), saved := io.BytesIO())
    loaded = Forest.parse(LN)
    loaded.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
    for other in (loaded, Forest.parse(str(forest).upper().replace("\n", "\r\n\r\n"), dtype=dtype)):
        assert all(map(torch.equal, other.state_dict().values(), forest.state_dict().values()))


def test_format_1_opens_and_a_bad_state_changes_nothing():
    stored = {"constants": [1.5], "program": [0, -2, -1, 1], "offsets": [0, 3, 4], "format": 1}
    state, forest = {name: torch.tensor(value) for name, value in stored.items()}, Forest()
    forest.load_state_dict(state)
    for change, words in (({"format": 2}, "format 2"), ({"program": [0, -1, -1, 1]}, "malformed")):
        with pytest.raises(ValueError, match=words):
            forest.load_state_dict(state | {name: torch.tensor(value) for name, value in change.items()})
    assert forest.expressions() == ["eml(x0, 1.5)", "x1"]


def test_sympy_reduces_the_logarithm():
    import sympy

    (expression,) = Forest.parse(LN).to_sympy(guards=False)
    x = sympy.Symbol("x", positive=True)
    assert sympy.expand_log(expression.subs("x0", x)) == sympy.log(x)


@pytest.mark.parametrize("tree", ["eml(x0, -0.25)", "eml(eml(5, 1), x0)", "eml(-60, eml(x0, 9))", LN])
def test_sympy_equals_the_tree(tree):
    forest, x = Forest.parse(tree, dtype=torch.float64), torch.tensor([[0.0], [-2], [1.5]], dtype=torch.float64)
    (expression,) = forest.to_sympy()
    assert [float(expression.subs("x0", value)) for value in x.flatten().tolist()] == pytest.approx(
        forest(x)[0].tolist()
    )


def test_a_constant_must_fit_its_dtype():
    assert Forest.parse(["3.4028235e38", "-inf"]).constants.tolist() == [torch.finfo().max, -math.inf]
    assert Forest.parse("1e39", dtype=torch.float64).constants.item() == 1e39
    with pytest.raises(ValueError, match=r"too large for torch\.float16"):
        Forest.parse("70000", dtype=torch.float16)
    with pytest.raises(ValueError, match="floating-point dtype"):
        Forest.parse("1", dtype=torch.int32)


def test_a_forest_made_in_inference_mode_is_checked_once_for_each_program(place, monkeypatch):
    builds, build = [], program.build
    monkeypatch.setattr(program, "build", lambda *args: (builds.append(args), build(*args))[1])
    with torch.inference_mode():
        forest, x = Forest.parse("eml(x0, 1)").to(place.device), torch.tensor([[0.0, 1.0]], device=place.device)
        assert [forest(x).item() for _ in range(5)] == [1] * 5 and len(builds) == 1
        forest.program[0] = 1
        assert forest(x).item() == pytest.approx(math.e) and len(builds) == 2


@pytest.mark.parametrize("route", ["data", "numpy", "new data"])
def test_a_program_edited_behind_torchs_back_is_the_one_that_runs(route, place):
    forest, x = Forest.parse("eml(x0, 1)").to(place.device), torch.tensor([[0.0, 1.0]], device=place.device)
    assert forest(x).item() == 1
    if route == "new data":
        forest.program.data = forest.program.new_tensor([1, -2, -1])
    else:
        (forest.program.numpy() if route == "numpy" and forest.program.is_cpu else forest.program.data)[0] = 1
    assert forest(x).item() == pytest.approx(math.e)


def test_a_constant_keeps_its_guard_in_the_plain_formula():
    (formula,) = Forest.parse("eml(x0, -0.25)").to_sympy(guards=False)
    assert complex(formula.subs("x0", 0)) == pytest.approx(1 - math.log(1e-12))


def test_an_optimizer_trains_a_forest_that_is_loaded_after_it_was_made():
    forest, x = Forest.parse("eml(x0, 2)"), torch.rand(4, 1) + 1
    optimizer, earlier = torch.optim.SGD(forest.parameters(), 0.1), forest(x)
    forest.load_state_dict((loaded := Forest.parse(LN)).state_dict())
    for each in (forest, loaded):
        each(x).sum().backward()
    optimizer.step()
    assert earlier.grad_fn is not None  # a graph of the old size is still alive
    torch.testing.assert_close(forest.constants, loaded.constants - 0.1 * loaded.constants.grad)


@pytest.mark.parametrize("learns", [False, True])
def test_loading_keeps_a_forest_frozen_or_not(learns):
    forest = Forest().requires_grad_(learns)
    forest.load_state_dict(Forest.parse(LN, dtype=torch.float64).state_dict())
    assert forest.constants.requires_grad == learns and forest.expressions() == [LN]


def test_torch_func_differentiates_the_constants(place):
    forest, x = Forest.parse([LN, "eml(0.5, eml(x1, 2))"]).to(place.device), (torch.rand(6, 2) + 0.5).to(place.device)
    parts, constants = (forest.program, forest.offsets), forest.constants.detach()

    def loss(constants, x):
        return hwsel.eml_forest_mse(*parts, constants, x, x[:, 1]).sum() + hwsel.eml_forest(*parts, constants, x).sum()

    actual = torch.func.grad(loss)(constants, x)  # first, so that what it caches must serve autograd too
    expected = torch.autograd.grad(loss(forest.constants, x), forest.constants)[0].cpu().double()
    assert_near(actual, expected, slack=10)
    for dims, args in (((0, None), (constants.expand(2, -1), x)), ((None, 0), (constants, x.expand(2, -1, -1)))):
        assert_near(torch.vmap(torch.func.grad(loss), dims)(*args), expected.expand(2, -1), slack=10)
    slope = torch.func.jvp(lambda c: loss(c, x), (constants,), (torch.ones_like(constants),))[1]
    assert_near(slope, expected.sum(), slack=50)


def test_every_generation_runs_the_same_compiled_kernels(triton_device):
    from hwsel_kernels.runtime import compiler

    x = torch.rand(9, 3, device=triton_device)
    for trees, depth in ((4, 3), (1, 1), (7, 2)):
        Forest.random(trees, 3, depth).to(triton_device).mse(x, x[:, 0]).sum().backward()
    launches = [launch for found in cache.DECISIONS.values() if found for launch in found.plan.launches]
    variants = {compiler._variant(launch, triton_device) for launch in launches}
    assert len(launches) == 12 and len(variants) == 3  # the leaves, the loss and its gradient


@pytest.mark.gpu
def test_a_new_generation_compiles_nothing(monkeypatch):
    import triton

    from hwsel_kernels.runtime import toolchain

    x, compiled = torch.rand(1000, 3, device="cuda"), []
    for trees, depth in ((64, 3), (1, 1), (1001, 9), (16, 0)):
        Forest.random(trees, 3, depth).cuda().mse(x, x[:, 0]).sum().backward()
        monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **about: compiled.append(about["repr"]))
    assert not compiled
    toolchain.hwsel_trial[(1,)](x.half())  # the hook does see a compile, of a variant that no other test makes
    assert compiled
