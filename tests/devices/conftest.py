"""A machine with nothing on it, to which each test adds fake hardware."""

import glob
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torch_hwsel as hw
from torch_hwsel.devices import discovery
from torch_hwsel.devices.discovery import child, cuda, sysfs
from torch_hwsel.devices.selection import router
from torch_hwsel.devices.sharing import claims

from .lab import Lab

ARCHS = ("sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120")
# Makes a child's torch pass for a CUDA 13 build, and hides real hardware from it.
CUDA_BUILD = f"""
import torch, torch_hwsel as hw
import torch_hwsel._torch_private
torch.version.cuda, hw._torch_private.cuda_arch_flags = "13.0", lambda: {ARCHS}
from torch_hwsel.devices.discovery import sysfs
sysfs.text, sysfs.names = lambda path: None, lambda pattern: []
"""


@pytest.fixture
def bare(tmp_path, monkeypatch):
    """Returns a function that writes files under the fake root."""
    if sys.platform != "linux":
        pytest.skip("fakes Linux's files and libraries")
    for name in discovery._VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    monkeypatch.setenv("HWSEL_CLAIM_DIR", str(tmp_path / "claims"))
    monkeypatch.setenv("HWSEL_CACHE_DIR", str(tmp_path / "cache"))
    root, text, names = tmp_path / "root", sysfs.text, sysfs.names
    monkeypatch.setattr(sysfs, "text", lambda path: text(f"{root}{path}"))
    monkeypatch.setattr(sysfs, "names", lambda pattern: names(f"{glob.escape(str(root))}{pattern}"))
    link, may_open = sysfs.link, sysfs.may_open
    monkeypatch.setattr(sysfs, "link", lambda path: link(f"{root}{path}"))
    monkeypatch.setattr(sysfs, "may_open", lambda path: may_open(f"{root}{path}"))
    monkeypatch.setattr(cuda, "_numberings", {})
    monkeypatch.setattr(discovery.rocm, "_numberings", {})
    monkeypatch.setattr(router, "_warned", set())
    monkeypatch.setattr(claims, "_warned", False)
    monkeypatch.setattr(discovery.wgpu, "_adapters", list)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    for runtime in ("cuda", "hip", "xpu"):
        monkeypatch.setattr(torch.version, runtime, None)

    def write(folder, **files):
        (root / folder).mkdir(parents=True, exist_ok=True)
        for name, value in files.items():
            (root / folder / name).write_text(f"{value}\n")

    hw.release()
    yield write
    hw.release()


@pytest.fixture(scope="session")
def fake_libraries(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler to build the fake driver")
    folder = tmp_path_factory.mktemp("driver")
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        source = Path(__file__).with_name("fake_driver.c")
        subprocess.run(["cc", "-shared", "-fPIC", "-w", "-o", folder / name, source], check=True)
    return folder


def card(name="A100", chip=80, sms=108, total=40, free=None, busy=0, processes=0, mode=0, kind="card"):
    return f"{name} {chip} {sms} {total} {total if free is None else free} {busy} {processes} {mode} {kind}"


@pytest.fixture
def nvidia(bare, fake_libraries, tmp_path, monkeypatch):
    """Returns a function that sets the fake driver's cards."""
    monkeypatch.setenv("LD_LIBRARY_PATH", str(fake_libraries))
    monkeypatch.setenv("FAKE_CARDS", str(tmp_path / "cards"))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(child, "compiled_architectures", lambda: ARCHS)

    def install(*cards):
        (tmp_path / "new").write_text("\n".join(cards))
        os.replace(tmp_path / "new", tmp_path / "cards")

    return install


@pytest.fixture
def lab(bare, tmp_path):
    yield (lab := Lab(tmp_path))
    for job in lab.jobs:
        job.kill()
