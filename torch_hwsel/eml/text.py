"""Trees as text, such as `eml(x0, 1.5)`."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import torch

from .program import CONSTANT, MOST_DEPTH, MOST_OPERATORS, MOST_VARIABLES, OPERATOR

T = TypeVar("T")

_TOKEN = re.compile(
    r"""\s*(?: (?P<open>eml\s*\() | x_?(?P<variable>[0-9]{1,9})\b
      | (?P<number>[-+\N{MINUS SIGN}]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?|inf\b|nan\b))
      | (?P<comma>,) | (?P<close>\)) | (?P<end>\Z) | (?P<other>\S) )""",
    re.IGNORECASE | re.VERBOSE,
)
_EXPECTED = {
    "operand": "eml(, a variable such as x0, or a number",
    "comma": "a comma",
    "close": "a closing bracket",
    "end": "the end",
}


def parse(text: str, tree: int, dtype: torch.dtype) -> tuple[list[int], list[float]]:
    """The tokens, in postfix order, and the constants. `tree` numbers it in error messages."""
    tokens: list[int] = []
    constants: list[float] = []
    expected, depth, operators = ["end", "operand"], 0, 0
    largest = torch.finfo(dtype).max
    for found in _TOKEN.finditer(text):
        kind, wanted, problem = found.lastgroup, expected.pop(), None
        if wanted != ("operand" if kind in ("open", "variable", "number") else kind):
            problem = f"expected {_EXPECTED[wanted]}"
        elif kind == "open":
            depth, operators = depth + 1, operators + 1
            expected += ["close", "operand", "comma", "operand"]
            if depth > MOST_DEPTH or operators > MOST_OPERATORS:
                problem = f"past the limit of {MOST_DEPTH} levels of nesting or {MOST_OPERATORS} operators"
        elif kind == "close":
            depth -= 1
            tokens.append(OPERATOR)
        elif kind == "variable":
            tokens.append(int(found[kind]))
            problem = f"past the limit of {MOST_VARIABLES} variables" if tokens[-1] >= MOST_VARIABLES else None
        elif kind == "number":
            tokens.append(CONSTANT)
            constants.append(float(found[kind].replace("\N{MINUS SIGN}", "-")))
            # Up to half a step past the largest value rounds down to it.
            if abs(constants[-1]) > largest and "inf" not in found[kind].lower():
                rounded = torch.tensor(constants[-1], dtype=torch.float64, device="cpu").to(dtype).item()
                problem = f"too large for {dtype}, which ends at {largest:.4g}" if math.isinf(rounded) else None
        if problem:
            at = found.end() - len(found[0].lstrip())
            raise ValueError(
                f"tree {tree}, column {at + 1}: {problem}, at {repr(text[at : at + 20]) if text[at:] else 'the end'}"
            )
        if not expected:
            break
    return tokens, constants


def fold(
    tokens: Iterable[int], constants: Iterator[T], variable: Callable[[int], T], join: Callable[[T, T], T]
) -> list[T]:
    """Rebuild each tree from the bottom up."""
    stack: list[T] = []
    for token in tokens:
        if token == OPERATOR:
            stack[-2:] = [join(*stack[-2:])]
        else:
            stack.append(next(constants) if token == CONSTANT else variable(token))
    return stack
