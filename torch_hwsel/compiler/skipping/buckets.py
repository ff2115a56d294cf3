"""The few sizes that packed batches are rounded up to, so that a handful of CUDA graphs serves them all.

The first batches set three sizes near their mean. The largest is captured first, so the others fit in its memory.
A capture costs as much as some thirty steps, so any other size is added only once it would have saved more than that.
"""

import collections

SMALLEST = 128
_STEPS = 8  # sizes between one power of two and the next
_FIRST_CALLS = 3  # These set the first sizes. They and the next, which is captured, all get the largest.
_FIRST_SIZES = 1.6, 1.25, 1.0  # over their mean
_MARGIN = 1.2  # of a larger size, over the batch that needs it
_COMMON = 8  # uses, after which such a size is captured
_PATIENCE = 50  # the steps' work that any other size must have saved


def _rounded(count: float) -> int:
    step = max((1 << int(count).bit_length() - 1) // _STEPS, 64) if count > SMALLEST else SMALLEST
    return int(-(-count // step) * step)


class Buckets:
    def __init__(self) -> None:
        self.sizes: list[int] = []
        self._calls = self._first_kept = self._first_total = 0
        self._savings: collections.Counter[int] = collections.Counter()  # the tokens that each size would have saved
        self._outliers: collections.Counter[int] = collections.Counter()  # the uses of each size above the first

    def is_common(self, size: int) -> bool:
        """Whether it is worth a capture."""
        return size not in self._outliers or self._outliers[size] >= _COMMON

    def __call__(self, kept: int, total: int) -> int:
        kept, self._calls = max(kept, 1), self._calls + 1
        if self._calls <= _FIRST_CALLS:
            self._first_kept, self._first_total = self._first_kept + kept, max(self._first_total, total)
            mean = self._first_kept / self._calls
            self.sizes = [_rounded(min(factor * mean, self._first_total)) for factor in _FIRST_SIZES]
        if self._calls <= _FIRST_CALLS + 1 and kept <= self.sizes[0]:
            return self.sizes[0]
        if not (size := min((each for each in self.sizes if each >= kept), default=0)):
            self.sizes.append(size := _rounded(min(kept * _MARGIN, total)))
        if size > self.sizes[0]:
            self._outliers[size] += 1
        candidate = _rounded(kept)
        while candidate < size:
            self._savings[candidate] += size - candidate
            candidate = _rounded(candidate + 1)
        for best, saving in self._savings.most_common(1):
            if saving >= _PATIENCE * best:
                self.sizes.append(best)
                self._savings.clear()
        return size


def exactly(kept: int, total: int) -> int:
    """Where nothing is captured. Compilers treat a size of 1 as a constant."""
    return max(kept, 2)
