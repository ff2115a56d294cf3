"""Fine-tuning on several ranks."""

import pytest

from ..children import python
from .padded import MARKS

pytestmark = MARKS


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_ranks_with_other_lengths_train_as_in_eager_mode(kind, device, tmp_path):
    """Two over Gloo. NCCL takes one rank for each card."""
    ranks = 2 if device.type == "cpu" else 1
    printed = python("-m", "tests.compiler.sharded", ranks, tmp_path / "store", device, kind, timeout=300).stdout
    assert printed.count("agrees") == ranks
