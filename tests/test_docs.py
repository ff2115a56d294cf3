"""The recipes run as printed, and signatures are as shown."""

import inspect
import json
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import torch_hwsel as hw
from torch_hwsel.eml import Forest

from .children import ROOT, environment, needs, python

RECIPES = dict(
    re.findall(
        r"(?s)\n## ([^\n]+)\n(?:(?!\n## ).)*?```python\n(.*?)```", (ROOT / "docs" / "recipes.md").read_text("utf-8")
    )
)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["Plain torch", "No branch on the device", "argparse", "Lightning", "transformers", "Accelerate"]
)
def test_recipe(name):
    assert "ran on cpu" in python("-c", RECIPES[name], HWSEL_DEVICE="cpu").stdout


@pytest.mark.slow
def test_the_ray_recipe(request):
    """Ray listens on every address, and asks the clouds' metadata servers unless it finds a cluster file."""
    apart = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    needs(shutil.which("unshare") and not subprocess.run([*apart, "true"]).returncode, "a network namespace")
    home = tempfile.TemporaryDirectory(dir="/tmp")  # short, since Ray's sockets lie in it
    request.addfinalizer(home.cleanup)
    Path(home.name, "ray_bootstrap_config.yaml").write_text("{}")
    settings = {"RAY_USAGE_STATS_ENABLED": 0, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0, "RAY_ADDRESS": "local"}
    env = environment(HOME=home.name, RAY_TMPDIR=home.name, HWSEL_DEVICE="cpu", **settings)
    done = subprocess.run([*apart, sys.executable, "-c", RECIPES["Ray"]], env=env, capture_output=True, timeout=300)
    assert b"ran on cpu cpu" in done.stdout, done.stderr[-3000:]


def test_the_api_reference_is_current():
    assert runpy.run_path(str(ROOT / "docs" / "reference.py"))["page"]() == (ROOT / "docs" / "api.md").read_text(
        "utf-8"
    )


def test_signatures_in_the_docs_mark_keyword_only_arguments():
    known = {name: getattr(hw, name) for name in hw.__all__} | {name: getattr(Forest, name) for name in vars(Forest)}
    pages = "".join(page.read_text("utf-8") for page in (ROOT / "docs").glob("*.md"))
    shown = [found for found in re.findall(r"\| `(?:\w+\.)?(\w+)\(([^`]*)\)`", pages) if found[0] in known]
    assert len(shown) > 12
    for name, arguments in shown:
        parameters = inspect.signature(known[name]).parameters
        before_the_star = [parameters.get(word) for word in re.findall(r"(\w+)=", arguments.partition("*")[0])]
        assert not [p for p in before_the_star if p and p.kind is p.KEYWORD_ONLY], name


def test_the_summaries_figures_are_the_reports():
    from benchmarks import summaries

    gains, overview = summaries.gains(ROOT / "docs"), summaries.overview(ROOT / "docs")
    assert gains in (ROOT / "README.md").read_text("utf-8")
    assert overview in (ROOT / "docs" / "performance.md").read_text("utf-8")
    assert (gains.count("\n"), overview.count("\n")) == (len(summaries.GAINS) + 1, len(summaries.HEADLINES) + 1)


@pytest.mark.slow
def test_a_partial_run_of_the_benchmarks_keeps_the_other_figures(tmp_path):
    from benchmarks import pages

    docs = shutil.copytree(ROOT / "docs", tmp_path / "docs")
    (device, section), before = next(iter(pages.read(docs / "results.md")[1].items())), [*pages.tables(docs)]
    note, version = section.parts[pages.NOTES][0], section.heading.partition(", torch ")[2]
    results = [
        {"group": before[0].heading, "case": "one", "eager": {"hwsel": 1.0, "eager": 7.0}},
        {"note": re.sub(r"\d", "9", note[2:])},
    ]
    runs = [{"fullname": str(info), "extra_info": info | {"device": device, "torch": version}} for info in results]
    (tmp_path / "run.json").write_text(json.dumps({"benchmarks": runs}))
    python("-m", "benchmarks.report", tmp_path / "run.json", "--docs", docs)
    first, *others = pages.tables(docs)
    assert first.rows == [{"case": "one", "time": "1.0 s", "vs eager": "7.00x"}] and others == before[1:]
    notes = pages.read(docs / "results.md")[1][device].parts[pages.NOTES]
    assert notes == [re.sub(r"\d", "9", note), *section.parts[pages.NOTES][1:]]
