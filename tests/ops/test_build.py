import sys

import pytest

from torch_hwsel._dispatch.build import Build

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs a shell")


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Makes a shell script the compiler. The cache's name must stay text."""
    monkeypatch.setenv("HWSEL_CACHE_DIR", str(tmp_path / "a $(b) 'c"))
    monkeypatch.setenv("CXX", str(path := tmp_path / "cxx"))
    return lambda script: (path.write_text(f"#!/bin/sh\n{script}"), path.chmod(0o755))


def files(cache):
    return [path for path in cache.iterdir() if path.suffix != ".lock"]


WRITES = 'for last; do :; done; echo built > "$last"'


def test_it_builds_in_the_background_and_only_once(compiler, tmp_path):
    compiler(f"until [ -e {tmp_path}/go ]; do sleep 0.01; done; {WRITES}")
    build = Build("dispatch.cpp")
    assert build.result(waits=False) is None
    (tmp_path / "go").touch()
    path = build.result(waits=True)
    assert path.read_text() == "built\n" and files(path.parent) == [path]
    compiler("exit 1")
    assert Build("dispatch.cpp").result(waits=False) == path


@pytest.mark.parametrize("damage", [b"", b"bu", b"bUilt\n"])
def test_a_damaged_library_is_built_again(damage, compiler):
    compiler(WRITES)
    Build("dispatch.cpp").result(waits=True).write_bytes(damage)
    path = Build("dispatch.cpp").result(waits=True)
    assert path.read_text() == "built\n" and files(path.parent) == [path]


def test_builds_that_start_together_run_one_compiler(compiler, tmp_path):
    compiler(f"echo >> {tmp_path}/runs; until [ -e {tmp_path}/go ]; do sleep 0.01; done; {WRITES}")
    builds = [Build("dispatch.cpp") for _ in range(8)]
    (tmp_path / "go").touch()
    (path,) = {build.result(waits=True) for build in builds}
    assert (tmp_path / "runs").read_text() == "\n" and files(path.parent) == [path]


@pytest.mark.parametrize(
    ("script", "words"), [(f"{WRITES}; echo 'x: error: no'; echo more; exit 1", "x: error: no"), (None, "No such file")]
)
def test_a_failure_names_its_cause_and_leaves_nothing(script, words, compiler, tmp_path):
    if script:
        compiler(script)
    with pytest.raises(OSError, match=words):
        Build("dispatch.cpp").result(waits=True)
    assert not files(tmp_path / "a $(b) 'c")
