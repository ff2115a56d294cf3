"""The pytest plugin, as another project uses it."""

import json
import subprocess
import sys

import pytest

from .children import environment
from .test_docs import RECIPES

pytestmark = pytest.mark.slow

QUEUED = """
import time, pytest, torch

queued = []

@pytest.fixture(scope="session")
def slow_device(hwsel_device):
    '''Its work takes time only when it is waited for.'''
    torch.cpu.synchronize = lambda device: time.sleep(0.02 * len([queued.pop() for _ in range(len(queued))]))

def test_called(hwsel_benchmark, slow_device):
    calls = []
    hwsel_benchmark.group = "sums"
    hwsel_benchmark(lambda: (queued.append(1), calls.append(1), time.sleep(len(calls) == 1)))

def test_pedantic(hwsel_benchmark, slow_device):
    hwsel_benchmark.pedantic(lambda: queued.append(1), setup=lambda: queued.extend([1] * 2), rounds=2)
    assert not queued
"""


def pytest_on(text, folder, *flags):
    (folder / "test_theirs.py").write_text(text)
    command = [sys.executable, "-m", "pytest", "-v", "-rs", *flags]
    env = environment(PYTEST_XDIST_WORKER=None)  # pytest-benchmark turns itself off under xdist
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    return done.stdout + done.stderr


def test_it_imports_nothing_until_it_is_used(tmp_path):
    inert = "import sys\ndef test_inert(): assert 'hwsel_pytest' in sys.modules and 'torch' not in sys.modules"
    assert "1 passed" in pytest_on(inert, tmp_path)


def test_the_recipe_with_absent_and_misspelt_devices(tmp_path):
    assert "test_product[cpu] PASSED" in pytest_on(RECIPES["pytest"], tmp_path)
    output = pytest_on(RECIPES["pytest"], tmp_path, "--hwsel-device", " CPU, tpu:9")
    assert "1 passed, 1 skipped" in output and "there is no tpu:9 here" in output
    assert "unknown backend 'cdua'" in pytest_on(RECIPES["pytest"], tmp_path, "--hwsel-device=cdua")


def test_a_benchmark_warms_up_waits_and_groups(tmp_path):
    flags = ["--hwsel-device=cpu", "--benchmark-json=out.json", "--benchmark-max-time=0.1"]
    assert "2 passed" in pytest_on(QUEUED, tmp_path, *flags)
    called, pedantic = json.loads((tmp_path / "out.json").read_text())["benchmarks"]
    assert (called["group"], pedantic["group"]) == ("sums on cpu", "cpu")
    assert called["stats"]["min"] >= 0.02 and pedantic["stats"]["min"] >= 0.02
    assert called["stats"]["max"] < 1  # the first call sleeps for that long
