"""The command, and choosing in general, import no torch on an NVIDIA machine."""

import subprocess
import sys

import pytest
import torch

from torch_hwsel.devices.discovery import installed_torch

from ..children import environment, python
from .conftest import card


def install_a_torch_that_must_not_be_imported(folder):
    """A CUDA 13 build, to judge by its files. Its list of architectures lies across two of the pieces that are read."""
    (folder / "torch" / "lib").mkdir(parents=True)
    (folder / "torch" / "__init__.py").write_text(f"open({str(folder / 'imported')!r}, 'w')\nraise SystemExit(9)\n")
    (folder / "torch" / "version.py").write_text("__version__ = '2.11.0+cu130'\ncuda = '13.0'\nhip = xpu = None\n")
    library = b"\0sm_90\0".ljust(2**20 - 9, b"\0") + b"sm_75 sm_80 sm_86 compute_120\0sm_60 or newer\0"
    (folder / "torch" / "lib" / "libtorch_python.so").write_bytes(library)


@pytest.mark.slow
def test_list_select_and_a_waiting_run_import_no_torch_even_in_a_child(nvidia, lab, tmp_path, monkeypatch):
    install_a_torch_that_must_not_be_imported(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    nvidia(card("P100", chip=60, sms=120), card())
    assert (
        "this torch has code for sm_75, sm_80, sm_86, compute_120, not sm_60"
        in python("-m", "torch_hwsel", "list").stdout
    )
    assert python("-m", "torch_hwsel", "select").stdout == "cuda:1\n"
    holder = lab.holds()
    command = [sys.executable, "-m", "torch_hwsel", "run", "--idle", "--wait", "600", "--", "echo", "started"]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as run:
        assert "in the queue" in run.stderr.readline()
        holder.kill()
        assert run.communicate(timeout=60)[0] == "started\n"
    assert not (tmp_path / "imported").exists()


@pytest.mark.versions
def test_torchs_files_say_what_torch_does(monkeypatch):
    imported = installed_torch.versions()
    monkeypatch.setattr(installed_torch, "imported", lambda: None)
    assert installed_torch.versions() == imported and imported.torch == torch.__version__
    if torch.version.cuda and not torch.version.hip:
        flags = python("-c", "import torch; print(torch._C._cuda_getArchFlags())").stdout.split()
        assert list(installed_torch.cuda_architectures()) == flags
