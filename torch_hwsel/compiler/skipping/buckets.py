"""The few sizes that packed batches are rounded up to, so that a handful of CUDA graphs serves them all.

There is one generous size at first. Two smaller ones soon follow, while the script still waits for the compiler. A
capture costs as much as some thirty steps, so any other is added only once it would have saved more than that.
"""

import collections

SMALLEST = 128
_STEPS = 8  # sizes between one power of two and the next
_FIRST_MARGIN, _MARGIN = 1.5, 1.2  # of a new largest size, over the batch that needs it
_COMMON = 8  # uses
_PATIENCE = 1, 2, 50  # steps' work, for the first size that is added, the second, and each later one


def _rounded(count: float) -> int:
    step = max((1 << int(count).bit_length() - 1) // _STEPS, 64) if count > SMALLEST else SMALLEST
    return int(-(-count // step) * step)


class Buckets:
    def __init__(self) -> None:
        self.sizes: list[int] = []
        self._added = 0
        self._savings: collections.Counter[int] = collections.Counter()  # the tokens that each size would have saved
        self._outliers: collections.Counter[int] = collections.Counter()  # the uses of each size above the first

    def is_common(self, size: int) -> bool:
        """Whether it is worth a capture."""
        return size not in self._outliers or self._outliers[size] >= _COMMON

    def __call__(self, kept: int, total: int) -> int:
        kept = max(kept, 1)
        if not (size := min((each for each in self.sizes if each >= kept), default=0)):
            self.sizes.append(size := _rounded(min(kept * (_MARGIN if self.sizes else _FIRST_MARGIN), total)))
        if size > self.sizes[0]:
            self._outliers[size] += 1
        candidate = _rounded(kept)
        while candidate < size:
            self._savings[candidate] += size - candidate
            candidate = _rounded(candidate + 1)
        for best, saving in self._savings.most_common(1):
            if saving >= _PATIENCE[min(self._added, 2)] * best:
                self._added += 1
                self.sizes.append(best)
                self._savings.clear()
        return size


def exactly(kept: int, total: int) -> int:
    """Where nothing is captured. Compilers treat a size of 1 as a constant."""
    return max(kept, 2)
