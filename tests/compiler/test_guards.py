"""Changes to code and variables after the compile, which some versions of Dynamo do not notice."""

import gc
import os
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

from torch_hwsel.compiler.frontend import guards

from .scripts import Custom, compare, report

pytestmark = [pytest.mark.slow, pytest.mark.versions, pytest.mark.usefixtures("without_inductor")]


class Base(nn.Module):
    def forward(self, x):
        return x.sin()


class Layer(Base):
    def forward(self, x):
        return super().forward(self.helper(x)) * self.gain + self.static(x) + self.of_the_class(x) + self.wrapped(x)

    def helper(self, x):
        return x.cos()

    @property
    def gain(self):
        return 2

    @staticmethod
    def static(x):
        return x / 2

    @classmethod
    def of_the_class(cls, x):
        return x / 3

    @torch.no_grad()
    def wrapped(self, x):
        return x / 4


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.layer = nn.Linear(8, 8), Layer()

    def forward(self, x):
        return self.layer(self.linear(x)) * float(os.getenv("A_GAIN", "1")) + ("AN_OFFSET" in os.environ)


def tripled(self, x):
    return x * 3


CHANGES = {
    "the model's forward": lambda patch: patch.setattr(Model, "forward", lambda m, x: m.linear(x)),
    "a layer's forward": lambda patch: patch.setattr(Layer, "forward", tripled),
    "its base's": lambda patch: patch.setattr(Base, "forward", tripled),
    "torch's": lambda patch: patch.setattr(nn.Linear, "forward", lambda m, x: x @ m.weight),
    "a method": lambda patch: patch.setattr(Layer, "helper", tripled),
    "its code": lambda patch: patch.setattr(Layer.helper, "__code__", tripled.__code__),
    "a decorated one": lambda patch: patch.setattr(Layer, "wrapped", torch.no_grad()(tripled)),
    "a property": lambda patch: patch.setattr(Layer, "gain", property(lambda m: 5)),
    "a static method": lambda patch: patch.setattr(Layer, "static", staticmethod(lambda x: x)),
    "a class method": lambda patch: patch.setattr(Layer, "of_the_class", classmethod(tripled)),
    "a tensor's method": lambda patch: patch.setattr(torch.Tensor, "cos", torch.Tensor.tanh),
    "a variable": lambda patch: patch.setenv("A_GAIN", "2"),
    "whether one is set": lambda patch: patch.setenv("AN_OFFSET", ""),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_late_change_takes_effect_at_once(name, device):
    def script(s):
        with pytest.MonkeyPatch.context() as patch:
            CHANGES[name](patch)
            yield s.step()
        with mock.patch.dict(os.environ, ANOTHER="1"):
            yield s.step()

    assert report(compare(Model, script, device)).kinds[0].route != "eager"


def by_key(m, x):
    try:
        gain = m.gains["late"]
    except KeyError:
        gain = 1
    return m.inner(x) * gain


def by_attribute(m, x):
    try:
        gain = m.late
    except AttributeError:
        gain = 1
    return m.inner(x) * gain


@pytest.mark.parametrize("forward", [by_key, by_attribute])
def test_a_lookup_that_failed_succeeds_later(forward, device):
    def script(s):
        s.model.late = s.model.gains["late"] = 3
        yield s.step()

    assert "failed lookup" in str(report(compare(lambda: Custom(forward, gains={}, inner=Model()), script, device)))


def test_a_wrapper_that_forwards_attributes_is_compiled_whole(device):
    class Wrapper(Custom):
        def __getattr__(self, name):
            try:
                return super().__getattr__(name)
            except AttributeError:
                return getattr(self.__dict__.get("_modules", {}).get("inner"), name)

    model = compare(lambda: Wrapper(lambda m, x: m.layer(m.a(x)), inner=Model()), lambda s: s.steps(1), device)
    assert "failed lookup" not in str(report(model))


def test_a_guard_keeps_no_class_alive():
    class Local(Base):
        pass

    holds, reference = guards.for_calls([(Base.forward.__code__, (Local(), None))], ()), weakref.ref(Local)
    assert holds()
    del Local
    gc.collect()
    assert not reference() and not holds()
