"""Adding a pass takes a function and a line, as CONTRIBUTING.md shows. And what passes may assume."""

import operator
import re
import runpy

import pytest
import torch

from torch_hwsel.compiler import passes, pipeline
from torch_hwsel.compiler.partition import splitting

from ..children import ROOT
from .scripts import Custom, compare

pytestmark = pytest.mark.usefixtures("without_inductor")


@pytest.fixture
def example(tmp_path):
    """The file of CONTRIBUTING.md's example."""
    code = re.search(r"(?s)## Adding a pass.*?```python\n(.*?)```", (ROOT / "CONTRIBUTING.md").read_text("utf-8"))[1]
    (file := tmp_path / "squares.py").write_text(code.replace("from ..", "from torch_hwsel.compiler."))
    return file


def with_pass(monkeypatch, file, first=False):
    new = passes.Pass(passes.Stage.DYNAMO, runpy.run_path(str(file))["rewrite"])
    monkeypatch.setattr(passes, "PASSES", [new, *passes.PASSES] if first else [*passes.PASSES, new])


@pytest.mark.slow
def test_the_documented_pass_runs_and_is_in_the_cache_key(example, device, partitions, monkeypatch):
    tags, tag = [], pipeline.private.cache_tag
    monkeypatch.setattr(pipeline.private, "cache_tag", lambda text: tags.append(text) or tag(text))
    with_pass(monkeypatch, example)
    compare(lambda: Custom(lambda m, x: torch.pow(m.a(x), 2).sin()), lambda s: s.steps(1), device)
    (graph,) = partitions
    assert "pow" not in str([node.target for node in graph.graph.nodes]) and passes.cache_key() in tags[0]


def test_the_cache_key_has_the_passes_their_order_and_their_files(example, monkeypatch, tmp_path):
    keys = {passes.cache_key()}
    (edited := tmp_path / "edited.py").write_text(example.read_text() + "# Another line.")
    for file, first in ((example, False), (example, True), (edited, False)):
        with monkeypatch.context() as patch:
            with_pass(patch, file, first)
            keys.add(passes.cache_key())
    assert len(keys) == 4
    assert {"kernels.py", "matmul.py", "attention.py"} <= {file.name for file in passes._our_files()}


def test_an_operators_name_does_not_say_whether_it_writes():
    graph, found = torch.fx.Graph(), {}
    (x := graph.placeholder("x")).meta["example_value"] = torch.ones(2, dtype=torch.bool)
    for target in (operator.and_, operator.or_, operator.iand, operator.ipow, torch.relu_):
        found[target.__name__] = splitting.mutated(graph.call_function(target, (x, x)))
    assert found == {"and_": [], "or_": [], "iand": [x], "ipow": [x], "relu_": [x]}
