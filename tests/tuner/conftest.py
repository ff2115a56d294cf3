import pytest

from torch_hwsel._dispatch import toolchain


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty cache, of which nothing has been read."""
    tuning = pytest.importorskip("hwsel_kernels.tuning", exc_type=ImportError)
    monkeypatch.setenv("HWSEL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "FOUND", {})
    monkeypatch.setattr(toolchain, "_complaints", set())
    return tmp_path


@pytest.fixture
def a100(monkeypatch):
    """Every device poses as a small card without TMA, of which nothing is known."""
    from hwsel_kernels.tuning import target

    chip = target.Target("sm_80", 2, "NVIDIA A100/../80GB", 163 << 10)
    monkeypatch.setattr(target, "of", lambda device: chip)
    return chip
