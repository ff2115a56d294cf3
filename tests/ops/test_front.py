import shutil

import pytest

from ..children import python

pytest.importorskip("triton")


@pytest.mark.slow
@pytest.mark.versions
@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_our_ops_behind_the_front():
    """A process keeps the front for good."""
    python("-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", "tests/ops/behind_front.py", timeout=600)
