"""Python that Dynamo would misread. Each program gives eager mode's results, before and after a late change."""

import collections
import contextlib
import dis
import functools
import itertools
import random
import sys
import textwrap
import types
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_hwsel as hw
from torch_hwsel.compiler.frontend import try_blocks

from .scripts import STEPS, Custom, assert_compiled, assert_same, compare, report

pytestmark = [pytest.mark.slow, pytest.mark.versions, pytest.mark.usefixtures("without_inductor")]
IMPORTED = {m.__name__: m for m in (collections, contextlib, functools, random, types, weakref, torch)} | {"nn": nn}
INSTANCE, FUNCTION = "class O: pass\no = O()", "def o(): pass"
CACHED = "@functools.lru_cache\ndef g(): return "
# The setup, an expression that the function multiplies by, and the late change.
STATE = {
    "an object's __dict__": (INSTANCE, "o.__dict__.get('g', 1)", "o.g = 3"),
    "a module's vars": ("o = nn.Module()", "vars(o).get('g', 1)", "o.g = 3"),
    "a Python module's attribute": ("o = types.ModuleType('m')", "getattr(o, 'g', 1)", "o.g = 3"),
    "a function's attribute": (FUNCTION, "1 + hasattr(o, 'g')", "o.g = 3"),
    "a class's names": ("class o: pass", "1 + ('g' in dir(o))", "o.g = 3"),
    "a subclass's attribute": ("class B: g = 1\nclass O(B): pass\no = O()", "o.g", "O.g = 3"),
    "a shadowed builtin": ("", "abs(-1)", "abs = lambda number: 3"),
    "a function's code": ("def g(): return 1", "g()", "g.__code__ = (lambda: 3).__code__"),
    "a default": ("def g(a=1): return a", "g()", "g.__defaults__ = (3,)"),
    "a mutable default": ("def g(a=[]): return a.append(1) or len(a)", "g()", ""),
    "an empty dict": ("d = {}", "1 + bool(d)", "d['g'] = 3"),
    "an order": ("d = collections.OrderedDict(a=1, b=2)", "next(iter(d.values()))", "d.move_to_end('a')"),
    "a ChainMap": ("d = collections.ChainMap({}, {'g': 1})", "d['g']", "d['g'] = 3"),
    "a weak dict": ("d = weakref.WeakValueDictionary()", "1 + ('g' in d)", "d['g'] = nn"),
    "a full deque": ("d = collections.deque([1, 2, 3], 3)", "d.append(d[0] + 3) or d[0]", ""),
    "identity": ("w = [object(), object()]", "1 + (w[0] is w[1])", "w[1] = w[0]"),
    "a tensor's history": ("w = torch.ones(1, requires_grad=True)", "1 + w.is_leaf", "w = w * 1"),
    "its own generator": ("r = random.Random(0)", "r.random()", ""),
    "the global generator": ("random.seed(0)", "random.sample([1, 2, 3, 4], 2)[0]", ""),
    "a cleared cache": (CACHED + "torch.rand(())", "g()", "g.cache_clear()"),
    "a cached list": (CACHED + "[]", "g().append(1) or len(g())", ""),
    "a cached method": ("class O:\n @functools.cache\n def g(s): return torch.rand(())\no = O()", "o.g()", ""),
    "asking for the compiler": ("", "1 + torch.compiler.is_compiling()", ""),
}
RAISES = "a[i] * 2"  # once `i` has changed
MANAGER = "@contextlib.contextmanager\ndef quietly():\n try: yield\n except IndexError: pass"
# The setup, and statements that come first in the function.
ERRORS = {
    "except": ("", f"try: y = {RAISES}\nexcept IndexError: y = a\nlog.append(y)"),
    "a bare except, further in": (f"def g():\n try: return {RAISES}\n except: return a", "log.append(g())"),
    "an except, further out": (f"def g(): return {RAISES}", "try: log.append(g())\nexcept Exception: pass"),
    "another error": ("", f"try: log.append({RAISES})\nexcept IndexError as error: raise KeyError from error"),
    "finally": ("", f"try: log.append({RAISES})\nfinally: log.append(None)"),
    "suppress": ("", f"with contextlib.suppress(IndexError): log.append({RAISES})"),
    "a context manager": (MANAGER, f"with quietly(): log.append({RAISES})"),
    "a side effect before the error": ("", f"log.append(None)\nlog.append({RAISES})"),
    "assert": ("", "assert i.sum() == 0"),
    "a distribution's arguments": ("", "log.append(torch.distributions.Normal(a, 1 - i).mean)"),
}
_numbers = itertools.count()


@pytest.fixture
def agrees(device, partitions, monkeypatch):
    """The script's function calls a small net, which must be compiled whatever becomes of the rest."""

    def run(wrap, setup, body, change):
        module = types.ModuleType(f"script_{next(_numbers)}")
        monkeypatch.setitem(sys.modules, module.__name__, module)
        vars(module).update(IMPORTED, a=torch.arange(2.0), i=torch.zeros(2, dtype=torch.long), log=[])
        exec(f"{setup}\ndef net(x): return x.sin() + 1\ndef f(x):\n{textwrap.indent(body, ' ')}", vars(module))
        torch.manual_seed(0)
        function, seen = wrap(module.f), []
        for call in range(2 * STEPS + 3):
            if call == STEPS:
                exec(change, vars(module))
            try:
                seen.append(function(torch.arange(4.0, device=device)))
            except Exception as error:
                seen.append(type(error))
            seen.append(module.log.copy())
            module.log.clear()
        return function, seen

    def both(*program):
        (_, expected), (function, ours) = run(lambda f: f, *program), run(hw.compile, *program)
        assert_same(ours, expected)
        assert isinstance(expected[0], torch.Tensor) and "failed" not in str(report(function))
        assert any("sin" in graph.code for graph in partitions)
        return function

    return both


@pytest.mark.parametrize("name", STATE)
def test_state(name, agrees):
    setup, expression, change = STATE[name]
    function = agrees(setup, f"gain = {expression}\nreturn net(x) * gain", change)
    if name not in ("a mutable default", "a cached list"):  # Its length is new on every call.
        assert_compiled(function)


@pytest.mark.parametrize("name", ERRORS)
def test_errors(name, agrees):
    setup, body = ERRORS[name]
    agrees(setup, f"{body}\nreturn net(x)", "i.fill_(9)")


def test_the_report_says_why(agrees):
    assert "`except` would not see" in str(report(agrees("", ERRORS["except"][1] + "\nreturn net(x)", "")))


def test_a_handler_around_plain_python_costs_nothing(agrees):
    body = "try: gain = int('2')\nfinally: log.append(None)\nwith torch.no_grad(): return net(x) * gain"
    assert "graph breaks" not in str(report(agrees("", body, "")))


def test_handlers_are_read_from_bytecode():
    def function():
        with contextlib.nullcontext():
            print([first for _ in range(1)])  # noqa: F821
        try:
            try:
                second()  # noqa: F821
            except (KeyError, torch.OutOfMemoryError):
                pass
        finally:
            print()

    def around(name):
        code = function.__code__
        return sorted(try_blocks.around(code, next(i.offset for i in dis.get_instructions(code) if i.argval == name)))

    assert around("range") == []
    assert around("second") == [("except", ["KeyError", "torch", "OutOfMemoryError"]), ("finally", [])]


def test_a_checkpoint_is_traced_unless_it_is_reentrant(device):
    layer = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).to(device)
    for is_reentrant in (False, True):
        function = hw.compile(lambda x, flag: checkpoint(layer, x, use_reentrant=flag).sin().cos())
        for _ in range(STEPS):
            function(torch.ones(4, device=device, requires_grad=True), is_reentrant).sum().backward()
        assert_compiled(function)
        assert ("reentrant" in str(report(function))) == is_reentrant


def test_an_optimizer_keeps_its_options_and_its_state(device):
    def run(wrap):
        weight = nn.Parameter(torch.ones(4, device=device))
        optimizer = torch.optim.Adam([weight])

        @wrap
        def step():
            optimizer.zero_grad()
            (weight.sin() * optimizer.param_groups[0]["lr"]).sum().backward()
            optimizer.step()

        for _ in range(STEPS):
            step()
        return optimizer.state_dict(), optimizer.state[weight]["step"].device

    assert_same(run(hw.compile), run(lambda function: function))


def test_slicing_a_module_list_is_no_break_once_our_layers_are_in_use(device, compiles):
    hw.nn.Linear(2, 2, activation="relu")
    layers = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(3))
    compare(lambda: Custom(lambda m, x: m.a(m.rest[:2][1](x).sin()), rest=layers), lambda script: (), device)
    assert compiles() == 1


def test_a_break_after_a_slice_has_become_a_constant(device):
    """Before Python 3.12, Dynamo's code for that frame cannot be hashed."""

    def forward(m, x):
        part, y = slice(1, None), m.b(m.a(x).sin()).cos()
        torch._dynamo.graph_break()
        return m.c(y[part]).sin()

    compare(lambda: Custom(forward), lambda script: (), device)
