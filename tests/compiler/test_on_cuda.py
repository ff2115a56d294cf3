"""Each script of on_cuda.py, in a process of its own."""

import pytest

from ..children import python
from .on_cuda import SCRIPTS


@pytest.mark.gpu
@pytest.mark.parametrize("name", SCRIPTS)
def test_script(name):
    allocator = "expandable_segments:True" if "expandable" in name else None
    python("-m", "tests.compiler.on_cuda", name, PYTORCH_CUDA_ALLOC_CONF=allocator, CUBLAS_WORKSPACE_CONFIG=":4096:8")
