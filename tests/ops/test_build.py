import sys

import pytest

from torch_hwsel.ops.build import Build

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs a shell")


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Makes a shell script the compiler. The cache's name must stay text."""
    monkeypatch.setenv("HWSEL_CACHE_DIR", str(tmp_path / "a $(b) 'c"))
    monkeypatch.setenv("CXX", str(path := tmp_path / "cxx"))
    return lambda script: (path.write_text(f"#!/bin/sh\n{script}"), path.chmod(0o755))


def test_it_builds_in_the_background_and_only_once(compiler, tmp_path):
    compiler(f'until [ -e {tmp_path}/go ]; do sleep 0.01; done; for last; do :; done; echo built > "$last"')
    build = Build("front.cpp")
    assert build.result(waits=False) is None
    (tmp_path / "go").touch()
    path = build.result(waits=True)
    assert path.read_text() == "built\n" and list((tmp_path / "a $(b) 'c").iterdir()) == [path]
    compiler("exit 1")
    assert Build("front.cpp").result(waits=False) == path


@pytest.mark.parametrize(
    ("script", "words"), [("echo 'x: error: no'; echo more; exit 1", "x: error: no"), (None, "not found")]
)
def test_a_failure_names_its_cause(script, words, compiler):
    if script:
        compiler(script)
    with pytest.raises(OSError, match=words):
        Build("front.cpp").result(waits=True)
