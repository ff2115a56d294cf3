"""Environment variables that are on or off."""

import os


def is_on(variable: str) -> bool:
    typed = os.environ.get(variable, "")
    if (word := typed.strip().lower()) not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
        raise ValueError(f"{variable} is {typed!r}: set it to 1 or 0")
    return word in ("1", "true", "yes", "on")
