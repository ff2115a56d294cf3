"""A forest's stored form, checked and turned into instructions. All of it is vectorized over trees.

`program` holds every tree's tokens in postfix order, and tree i is `program[offsets[i]:offsets[i + 1]]`.
A token is OPERATOR, CONSTANT (the next entry of `constants`) or a variable's number.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from .. import _torch_private as private

OPERATOR, CONSTANT = -1, -2
MOST_DEPTH, MOST_OPERATORS, MOST_VARIABLES = 64, 4095, 2**20

# What a value's parent does with it.
EXP, LOG, ROOT = range(3)
# Where an instruction finds an operand.
FROM_CONSTANT, FROM_VARIABLE, FROM_PREVIOUS, FROM_SLOT = range(4)


@dataclass(eq=False)
class Compiled:
    """One instruction for each operator, in postfix order. A tree that is a bare leaf gets one too.

    An instruction subtracts two terms, then takes the exp or log that its parent needs. Leaves have
    had theirs taken beforehand: term `3 * j + role` of the variables, or term `c` of the constants,
    whose last term is an extra zero. A row of `instructions` is (left, right, flags, save). `flags`
    packs the left source, right source and role, two bits each. `save` is the slot that keeps the
    result while its sibling is worked out, or -1.
    """

    instructions: np.ndarray
    starts: np.ndarray  # each tree's first instruction, and then the end
    roles: np.ndarray  # of the constants
    children: np.ndarray  # of each instruction: the instructions that give its terms, or -1
    heights: np.ndarray
    variables: int
    slots: int
    longest: int
    derived: dict[Hashable, Any] = field(default_factory=dict)  # what each backend makes of it

    def check_constants(self, count: int) -> None:
        if count != len(self.roles):
            raise _malformed(f"it reads {len(self.roles)} constants, but there are {count}")

    def on(self, device: torch.device) -> tuple[torch.Tensor, ...]:
        """The instructions, starts and roles, as int32 tensors."""
        if device not in self.derived:
            arrays = (self.instructions, self.starts, self.roles)
            with private.outside_transforms():
                self.derived[device] = tuple(torch.from_numpy(a.astype(np.int32)).to(device) for a in arrays)
        return self.derived[device]


def _malformed(problem: str) -> ValueError:
    return ValueError(f"malformed EML program: {problem}")


def check_tensors(program: torch.Tensor, offsets: torch.Tensor, constants: torch.Tensor) -> None:
    for name, tensor in (("program", program), ("offsets", offsets)):
        if tensor.dim() != 1 or tensor.dtype not in (torch.int32, torch.int64):
            raise _malformed(f"{name} must be a vector of int32 or int64, not {tensor.dtype} of {tuple(tensor.shape)}")
    if constants.dim() != 1 or not constants.is_floating_point():
        raise _malformed(f"constants must be a vector of floats, not {constants.dtype} of {tuple(constants.shape)}")


def _children(tokens: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Each token's left child, if it is an operator. Its right child is the token before it."""
    if len(offsets) == 0 or offsets[0] != 0 or offsets[-1] != len(tokens) or (np.diff(offsets) < 1).any():
        raise _malformed(f"offsets must rise from 0 to the number of tokens, {len(tokens)}")
    if (bad := np.flatnonzero((tokens < CONSTANT) | (tokens >= MOST_VARIABLES))).size:
        raise _malformed(f"token {bad[0]} is {tokens[bad[0]]}, which is no operator, constant or variable")
    lengths = np.diff(offsets)
    if (large := np.flatnonzero(lengths > 2 * MOST_OPERATORS + 1)).size:
        raise _malformed(f"tree {large[0]} is larger than the limit of {MOST_OPERATORS} operators")
    trees = np.repeat(np.arange(len(lengths)), lengths)
    # These count the values on the stack after each token.
    stacked = np.cumsum(np.where(tokens == OPERATOR, -1, 1)) - trees
    broken = stacked < 1
    broken[offsets[1:] - 1] |= stacked[offsets[1:] - 1] != 1
    if broken.any():
        raise _malformed(f"tree {trees[broken.argmax()]} is not one whole expression in postfix order")
    # An operator's result takes the place on the stack that its left operand had.
    order = np.argsort(stacked.astype(np.int16), kind="stable")
    left = np.zeros_like(order)
    left[order[1:]] = order[:-1]
    return left


def build(tokens: np.ndarray, offsets: np.ndarray) -> Compiled:
    left, roots = _children(tokens, offsets), offsets[1:] - 1
    is_operator = tokens == OPERATOR
    roles, frontier = np.full(len(tokens), ROOT), roots
    levels: list[np.ndarray] = []
    while (frontier := frontier[is_operator[frontier]]).size:
        if len(levels) == MOST_DEPTH:
            tree = np.searchsorted(offsets, frontier[0], "right") - 1
            raise _malformed(f"tree {tree} is nested deeper than the limit of {MOST_DEPTH}")
        levels.append(frontier)
        roles[left[frontier]], roles[frontier - 1] = EXP, LOG
        frontier = np.concatenate([left[frontier], frontier - 1])

    # A left result waits in the first slot that its right sibling does not use. Low slots are thus the busy ones.
    heights, slots_used, saves = np.zeros_like(roles), np.zeros_like(roles), np.full(len(tokens), -1)
    for nodes in reversed(levels):
        first, second = left[nodes], nodes - 1
        waits = is_operator[first] & is_operator[second]
        saves[first[waits]] = slots_used[second[waits]]
        slots_used[nodes] = np.maximum(slots_used[first], slots_used[second] + waits)
        heights[nodes] = 1 + np.maximum(heights[first], heights[second])

    is_constant, emits = tokens == CONSTANT, is_operator | (roles == ROOT)
    sources = np.select(
        [is_constant, ~is_operator, saves < 0], [FROM_CONSTANT, FROM_VARIABLE, FROM_PREVIOUS], FROM_SLOT
    )
    operands = np.select([is_constant, ~is_operator], [np.cumsum(is_constant) - 1, 3 * tokens + roles], saves)
    numbers = np.cumsum(emits) - 1
    nodes = np.flatnonzero(emits)
    real = is_operator[nodes]
    first, second = np.where(real, left[nodes], nodes), nodes - real
    flags = sources[first] | np.where(real, sources[second], FROM_CONSTANT) << 2 | roles[nodes] << 4
    starts = np.concatenate([[0], numbers[roots] + 1])
    return Compiled(
        np.stack([operands[first], np.where(real, operands[second], is_constant.sum()), flags, saves[nodes]], 1),
        starts,
        roles[is_constant],
        np.stack([np.where(is_operator[child], numbers[child], -1) for child in (first, second)], 1),
        heights[nodes],
        int(tokens.max(initial=-1)) + 1,
        int(slots_used.max(initial=0)),
        int(np.diff(starts).max(initial=0)),
    )


class Known(NamedTuple):
    copies: list[torch.Tensor]  # of the program and the offsets, as they were when it was built
    compiled: Compiled


_cache = WeakIdKeyDictionary()


def _has_layout_of(tensor: torch.Tensor, copy: torch.Tensor) -> bool:
    return (tensor.shape, tensor.dtype, tensor.device) == (copy.shape, copy.dtype, copy.device)


def last_built(program: torch.Tensor, offsets: torch.Tensor) -> Known | None:
    """The values of the two tensors may have changed since."""
    known: Known | None = _cache.get(program)
    return known if known and all(map(_has_layout_of, (program, offsets), known.copies)) else None


def _is_unchanged(tensor: torch.Tensor, copy: torch.Tensor) -> bool:
    """By value, since torch does not count a change made through `.data` or NumPy, or in inference mode."""
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():  # The host cannot wait, so each replay checks.
        message = "an EML forest changed after it was captured in a CUDA graph. Run it once, and capture it again"
        private.assert_on_device((tensor == copy).all(), message)
        return True
    return torch.equal(tensor, copy)


def compiled(program: torch.Tensor, offsets: torch.Tensor) -> Compiled:
    """Checked and built once for each state of the two tensors. Kernels never read them directly."""
    parts = program, offsets = torch.func.debug_unwrap(program), torch.func.debug_unwrap(offsets)
    if program.dim() > 1 or offsets.dim() > 1:
        raise _malformed("with a gradient transform, vmap can run over a forest's constants and data, not its trees")
    with private.outside_transforms():
        known = last_built(program, offsets)
        if known is None or not all(map(_is_unchanged, parts, known.copies)):
            built = build(*(t.cpu().numpy().astype(np.int64) for t in parts))
            known = _cache[program] = Known([t.clone() for t in parts], built)
    return known.compiled
