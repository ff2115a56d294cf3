"""The recipes run as printed, and signatures are as shown."""

import inspect
import re

import pytest

import torch_hwsel as hw
from torch_hwsel.eml import Forest

from .children import ROOT, python

RECIPES = dict(
    re.findall(r"(?s)\n## ([^\n]+)\n[^#]*?```python\n(.*?)```", (ROOT / "docs" / "recipes.md").read_text("utf-8"))
)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Plain torch", "argparse", "Lightning", "transformers"])
def test_recipe(name):
    assert "ran on cpu" in python("-c", RECIPES[name], HWSEL_DEVICE="cpu").stdout


def test_signatures_in_the_docs_mark_keyword_only_arguments():
    known = {name: getattr(hw, name) for name in hw.__all__} | {name: getattr(Forest, name) for name in vars(Forest)}
    pages = "".join(page.read_text("utf-8") for page in (ROOT / "docs").glob("*.md"))
    shown = [found for found in re.findall(r"\| `(?:\w+\.)?(\w+)\(([^`]*)\)`", pages) if found[0] in known]
    assert len(shown) > 12
    for name, arguments in shown:
        parameters = inspect.signature(known[name]).parameters
        before_the_star = [parameters.get(word) for word in re.findall(r"(\w+)=", arguments.partition("*")[0])]
        assert not [p for p in before_the_star if p and p.kind is p.KEYWORD_ONLY], name
