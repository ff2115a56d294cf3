"""What is on after calls, blocks and decorators, in one thread or several."""

import threading

import pytest

import torch_hwsel as hw
from torch_hwsel.overrides import switch

ALL = ("matmul", "attention", "norm", "loss", "conv")


@pytest.fixture(autouse=True)
def _off_afterwards():
    yield
    hw.accelerate(False)


def on():
    return hw.acceleration().groups


@pytest.mark.parametrize(
    ("choice", "groups"),
    [
        ({}, ALL),
        ({"only": "norm"}, ("norm",)),
        ({"only": " Loss, NORM "}, ("norm", "loss")),
        ({"only": ["conv", "loss"], "skip": "conv"}, ("loss",)),
        ({"skip": {"matmul"}}, ALL[1:]),
        ({"only": []}, ()),
    ],
)
def test_groups_as_typed(choice, groups):
    hw.accelerate()
    with hw.accelerate(**choice):
        assert on() == groups
    assert on() == ALL


@pytest.mark.parametrize("choice", [{"only": "nrom"}, {"skip": ["norm", 3]}, {"only": 7}])
def test_an_unknown_group_changes_nothing(choice):
    with pytest.raises(ValueError, match=r"unknown group .*Use matmul, attention"):
        hw.accelerate(**choice)
    assert not on()


def test_turning_some_off_leaves_the_rest():
    hw.accelerate()
    hw.accelerate(False, only="norm")
    hw.fast_fp32(False)
    assert switch.ON == {"matmul half", "attention", "loss", "conv"}
    hw.accelerate(False)
    hw.fast_fp32()
    assert switch.ON == {"matmul float32"} and on() == ("matmul",)


def test_a_block_puts_back_what_it_found():
    with hw.accelerate(False):
        hw.accelerate()
        assert on() == ALL
    assert not on()
    with hw.fast_fp32():
        hw.accelerate(only="norm")
    assert on() == ("norm",)


def test_one_object_as_a_recursive_decorator_and_as_a_block_again():
    block = hw.accelerate(only="loss")

    @block
    def descend(depth):
        return [on(), *(descend(depth - 1) if depth else []), on()]

    assert not on() and set(descend(2)) == {("loss",)} and not on()
    with pytest.raises(ZeroDivisionError), block:
        raise ZeroDivisionError(on())
    assert not on()
    with pytest.raises(TypeError, match=r"write @accelerate\(\)"):
        hw.accelerate(descend)


@pytest.mark.parametrize("make", [hw.accelerate, hw.fast_fp32])
def test_blocks_that_overlap_in_two_threads(make):
    entered, left, seen = threading.Event(), threading.Event(), []

    def second():
        with make():
            entered.set()
            left.wait(30)
            seen.append(on())

    with make():
        (thread := threading.Thread(target=second)).start()
        entered.wait(30)
    left.set()
    thread.join()
    assert seen[0] and not on()


def test_calls_in_a_loop_do_not_pile_up():
    for i in range(200):
        hw.accelerate(i % 2 == 0)
        with hw.fast_fp32():
            pass
    assert len(switch._entries) < 9 and not on()
