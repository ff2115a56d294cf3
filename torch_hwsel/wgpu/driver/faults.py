"""Bad values that only a kernel can see. It calls `fault(code)`, and the thread that launched it gets an error."""

INDEX, PROBABILITY, COUNT, DIVISOR, SPREAD = range(1, 6)
_ERRORS = {
    INDEX: (IndexError, "an index was out of range"),
    PROBABILITY: (RuntimeError, "a probability was negative, too large or NaN, or all of them were zero"),
    COUNT: (RuntimeError, "a count or a size did not agree with the values that it describes"),
    DIVISOR: (RuntimeError, "ZeroDivisionError: an integer was divided by zero"),
    SPREAD: (RuntimeError, "a standard deviation was negative or NaN"),
}


def error(code: int, where: str) -> Exception:
    kind, what = _ERRORS[code]
    return kind(f"{what}, {where}")
