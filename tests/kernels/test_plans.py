"""What a plan holds, and what its builder refuses."""

import pytest
import torch

from hwsel_kernels.runtime.builder import NotPlannable, build
from hwsel_kernels.runtime.plan import Allocation, DynamicInt, Pointer

X = torch.ones(4, 6)


def test_a_plan_is_data_that_holds_no_tensor():
    def function(builder, x, same, scale, size):
        out = builder.empty((size, 6), torch.float16)
        builder.launch("kernel", 3, out, x.T, builder.contiguous(same), scale, size, constants=("fixed",))
        builder.launch("no programs", 0, out)
        return out.view(-1), None, x

    plan = build(function, X[:, 1:], X[:, 1:], 0.5, 2)
    assert plan.allocations == (Allocation((12,), (1,), torch.float16), Allocation((4, 5), (5, 1), torch.float32, 1))
    (launch,), scale = plan.launches, plan.launches[0].args[3]
    assert [(pointer.slot, pointer.is_aligned) for pointer in launch.args[:3]] == [(4, True), (0, False), (5, True)]
    assert (launch.programs, scale.slot, launch.args[4], launch.constants) == (3, 2, 2, ("fixed",))
    assert (plan.outputs, plan.nbytes, plan.lean) == ((4, None, 0), 24 + 80, None)


@pytest.mark.parametrize(("lean_size", "is_kept"), [(10, True), (100, False)])
def test_a_lean_plan_is_kept_only_if_it_is_smaller(lean_size, is_kept):
    plan = build(lambda builder, x: builder.empty((lean_size if builder.offer_lean() else 100,), torch.uint8), X)
    assert plan.nbytes == 100 and (plan.lean is not None) == is_kept


def test_an_aten_call_comes_last_and_takes_whole_tensors():
    plan = build(lambda builder, x: builder.call_aten("op", x, [1], results=2), X)
    assert plan.aten_call == ("op", (Pointer(0, torch.float32, True, False), [1])) and plan.outputs == (1, 2)


REFUSED = {
    "one of torch's ops": lambda builder, x: x.clone(),
    "a tensor from elsewhere": lambda builder, x: builder.launch("kernel", 1, X),
    "an offset": lambda builder, x: builder.launch("kernel", 1, x[1:]),
    "a view of an argument": lambda builder, x: x.T,
    "part of an allocation": lambda builder, x: builder.empty((4,), x.dtype)[:2],
    "an allocation in two shapes": lambda builder, x: (out := builder.empty((4,), x.dtype), out.view(2, 2)),
    "a copy of a view": lambda builder, x: builder.contiguous(x.T),
    "a view for an ATen op": lambda builder, x: builder.call_aten("op", x.T, results=1),
    "a launch after an ATen op": lambda builder, x: (builder.call_aten("op", results=0), builder.launch("kernel", 1)),
}


@pytest.mark.parametrize("what", REFUSED)
def test_what_a_plan_cannot_hold_is_refused(what):
    with pytest.raises(NotPlannable):
        build(REFUSED[what], X)


@pytest.mark.parametrize("use", [lambda x: x * 2, lambda x: x > 0, lambda x: x == 2, float, bool])
@pytest.mark.parametrize("value", [0.5, DynamicInt(7)])
def test_a_value_that_changes_between_calls_cannot_be_built_into_a_plan(value, use):
    with pytest.raises(TypeError):
        build(lambda builder, x, scalar: (use(scalar), x)[1], X, value)
