"""Random bits as a function of a counter and a key, so that any kernel can draw the same ones again.

It uses operators alone, on int32, so it serves torch's tensors as it is, and Triton's once it has been jitted.
"""

from typing import Any


def bits(counter: "Any", first_key: "Any", second_key: "Any") -> "Any":  # Triton would evaluate bare annotations.
    """The shifts and multipliers are those of Chris Wellons's lowbias32, which is in the public domain."""
    x = counter + first_key
    x = (x ^ ((x >> 16) & 0xFFFF)) * 0x7FEB352D + second_key
    x = (x ^ ((x >> 15) & 0x1FFFF)) * -0x7B935975
    return x ^ ((x >> 16) & 0xFFFF)


def threshold(chance: float) -> int:
    """That share of all bits lies below it."""
    return min(round(chance * 2**32) - 2**31, 2**31 - 1)
