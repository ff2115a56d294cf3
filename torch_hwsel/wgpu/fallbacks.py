"""The count of ops that ran on the CPU. It can be read where wgpu is not installed."""

import collections

COUNTS: collections.Counter[str] = collections.Counter()


def fallback_counts() -> dict[str, int]:
    """How many times each op that has no WGSL kernel has run on the CPU.

    >>> fallback_counts()
    {}
    """
    return dict(COUNTS)
