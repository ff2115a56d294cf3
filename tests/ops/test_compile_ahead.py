import pytest

from ..children import python

pytest.importorskip("triton")

# KiB that one block may use, from each vendor's table of limits.
SHARED_MEMORY = {
    "sm_75": 64, "sm_80": 163, "sm_86": 99, "sm_90": 227, "sm_100": 227, "sm_120": 99, "gfx942": 64, "gfx1100": 64,
}  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("arch", SHARED_MEMORY)
def test_every_shipped_tile_compiles_within_shared_memory(arch):
    kernels = [line.split() for line in python("-m", "tests.ops.compile_ahead", arch, timeout=1800).stdout.splitlines()]
    assert {"hwsel_matmul", "hwsel_conv2d", "hwsel_pointwise", "hwsel_sum"} <= {name for name, _ in kernels}
    assert not [kernel for kernel in kernels if int(kernel[1]) > SHARED_MEMORY[arch] * 1024]
