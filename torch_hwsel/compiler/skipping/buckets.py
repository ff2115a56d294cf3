"""The few sizes that packed batches are rounded up to, so that a handful of CUDA graphs serves them all.

A capture costs as much as many steps. So there is one generous size at first, and a smaller one is added only once it
would have saved several steps' work. Each addition asks for more than the last.
"""

import collections

SMALLEST = 128
_STEPS = 8  # sizes between one power of two and the next
_FIRST_MARGIN, _MARGIN = 1.5, 1.2  # of a new largest size, over the batch that needs it
_PATIENCE = 3


def _rounded(count: float) -> int:
    step = max((1 << int(count).bit_length() - 1) // _STEPS, 64) if count > SMALLEST else SMALLEST
    return int(-(-count // step) * step)


class Buckets:
    def __init__(self) -> None:
        self.sizes: list[int] = []
        self._savings: collections.Counter[int] = collections.Counter()  # the tokens that each size would have saved

    def __call__(self, kept: int, total: int) -> int:
        kept = max(kept, 1)
        if not (size := min((each for each in self.sizes if each >= kept), default=0)):
            self.sizes.append(size := _rounded(min(kept * (_MARGIN if self.sizes else _FIRST_MARGIN), total)))
        candidate = _rounded(kept)
        while candidate < size:
            self._savings[candidate] += size - candidate
            candidate = _rounded(candidate + 1)
        for best, saving in self._savings.most_common(1):
            if saving >= _PATIENCE ** len(self.sizes) * best:
                self.sizes.append(best)
                self._savings.clear()
        return size


def exactly(kept: int, total: int) -> int:
    """Where nothing is captured. Compilers treat a size of 1 as a constant."""
    return max(kept, 2)
