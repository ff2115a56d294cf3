"""The recipes run as printed."""

import re

import pytest

from .children import ROOT, python

RECIPES = dict(
    re.findall(r"(?s)\n## ([^\n]+)\n[^#]*?```python\n(.*?)```", (ROOT / "docs" / "recipes.md").read_text("utf-8"))
)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Plain torch", "argparse", "Lightning", "transformers"])
def test_recipe(name):
    assert "ran on cpu" in python("-c", RECIPES[name], HWSEL_DEVICE="cpu").stdout
