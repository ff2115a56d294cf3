"""What `hwsel tune` gains on a card that the package has no table for."""

import json
import os

import torch

from tests.children import python


def test_an_unknown_card_without_tma(cuda, benchmark, tmp_path):
    caches = {"TRITON_CACHE_DIR": tmp_path / "triton", "HWSEL_CACHE_DIR": tmp_path}
    found = json.loads(benchmark.pedantic(lambda: python("-m", "benchmarks.unknown_card", **caches)).stdout)
    benchmark.extra_info.update(
        device=f"{torch.cuda.get_device_name(cuda)} (cuda)",
        report=found["report"],
        note=f"Treated as an unknown card without TMA, it is tuned in {found['seconds']:.0f} s from empty caches, on "
        f"{os.cpu_count()} cores. With that record, `accelerate` runs float32 4096³ at {found['matmul']:.2f}x cuBLAS "
        f"in GPU time, and the GPT-2 step at {found['step']:.2f}x in wall time.",
    )
