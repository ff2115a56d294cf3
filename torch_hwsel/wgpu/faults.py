"""Bad values that only a kernel can see. It calls `fault(code)`, and the next read from the device raises."""

INDEX, PROBABILITY, COUNT = 1, 2, 3
_ERRORS = {
    INDEX: (IndexError, "an index was out of range"),
    PROBABILITY: (RuntimeError, "a probability was negative, too large or NaN, or all of them were zero"),
    COUNT: (RuntimeError, "a count or a size did not agree with the values that it describes"),
}


def error(code: int, device: str) -> Exception:
    kind, what = _ERRORS[code]
    return kind(f"{what}, in an op on {device} since the last read from it")
