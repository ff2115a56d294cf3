"""`python -m benchmarks.compare` tells a slower commit from noise, and shows other kernels."""

import collections
import shutil
import subprocess
import sys

import pytest

from benchmarks import compare

from .children import ROOT, environment


def test_a_case_has_slowed_only_by_over_the_limit_and_in_most_turns():
    def has_slowed(ours):
        return compare.Result("case", ours, [1.0] * len(ours)).has_slowed()

    assert has_slowed([1.05] * 8) and has_slowed([1.2] * 7 + [0.5])
    assert not has_slowed([1.02] * 8) and not has_slowed([1.2] * 5 + [0.9] * 3)


def test_other_kernels_are_named():
    before = collections.Counter(gemm=2, relu=1)
    assert compare.kernel_changes(before, before) == "the same 3 kernels"
    assert compare.kernel_changes(collections.Counter(gemm=2, fused=1), before) == "other kernels: +1 fused, -1 relu"


@pytest.mark.slow
@pytest.mark.skipif(not (ROOT / "torch_hwsel").exists(), reason="needs the sources")
def test_it_times_each_commits_own_code(tmp_path):
    for name in compare.SOURCES:
        shutil.copytree(ROOT / name, tmp_path / name)
    with open(tmp_path / "torch_hwsel" / "eml" / "forest.py", "a") as file:
        print("Forest.forward = lambda self, x: x", file=file)
    command = [sys.executable, "-m", "benchmarks.compare", tmp_path, "--device", "cpu", "-k", "forests"]
    done = subprocess.run(command, cwd=ROOT, env=environment(), capture_output=True, text=True)
    assert done.returncode == 1 and "failed: forest forward, 64x500" in done.stdout, done.stdout + done.stderr
