"""Where each position of one padded batch goes when the batch is packed, and what it attends to there.

A position is kept if some mask lets a query see it, or a sink reads it. Kept positions come first, in order. After them
come fillers up to the size of a bucket, which see only themselves and get no gradient.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..reasons import Cause, Unsupported
from .locality import Axes

Rounding = Callable[[int, int], int]  # from the kept positions, and all positions, to the packed size


class Layout(NamedTuple):
    batch: int
    length: int
    kept: int
    is_kept: torch.Tensor  # for each position
    order: torch.Tensor  # each packed token's position
    spans: list[torch.Tensor]  # for each mask, as the attention op takes them


def positions(states: torch.Tensor) -> torch.Tensor:
    """Each one's number, as a row of width 1."""
    return torch.arange(states.shape[0] * states.shape[1], device=states.device).view(*states.shape[:2], 1)


def labelled(numbers: torch.Tensor, target: torch.Tensor, ignore_index: int) -> torch.Tensor:
    """Of the positions that a loss gets, with -1 for those that it ignores."""
    return numbers.reshape(target.shape).where(target != ignore_index, -1)


def weighted(numbers: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """The same for a sum, with -1 for the positions that have no weight."""
    return numbers.where(weights.any(-1, keepdim=True), -1)


def _seen(mask: torch.Tensor | None, is_causal: bool, numbers: torch.Tensor) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """As [batch, queries, keys], perhaps with 1 for the batch, and what must be true for that to be all of the mask."""
    length, conditions = numbers.shape[1], []
    if mask is None:
        mask = numbers.new_ones(length, length, dtype=torch.bool)
        mask = mask.tril_() if is_causal else mask
    elif mask.is_floating_point():
        is_zero, is_hidden = mask == 0, mask < torch.finfo(mask.dtype).min / 2
        # A query with nothing but very low scores sees every key.
        conditions = [(is_zero | is_hidden).all(), (is_zero.any(-1) | (mask == -torch.inf).all(-1)).all()]
        mask = is_zero
    return mask.expand(len(mask) if mask.dim() == 4 else 1, 1, length, length)[:, 0], conditions


def _ends(seen: torch.Tensor, axis: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Along an axis: whether anything is true, the first such place, and the one after the last."""
    is_any, first = seen.max(axis)
    return is_any, first, seen.shape[axis] - seen.flip(axis).max(axis).indices


def plan(
    rounding: Rounding | None, numbers: torch.Tensor, masks: Sequence[tuple[Any, bool]], needed: Sequence[torch.Tensor]
) -> Layout:
    """Without a `rounding`, the other positions follow the kept ones, and are computed as well.

    It waits for the device once. It raises `Unsupported` if some query's keys would not lie side by side.
    """
    (batch, length, _), total = numbers.shape, numbers.numel()
    found = [_seen(mask, is_causal, numbers) for mask, is_causal in masks]
    readers, conditions = [_ends(seen, 1) for seen, _ in found], [each for _, own in found for each in own]
    marks = numbers.new_zeros(total + 1, dtype=torch.bool)  # The last is for what a loss ignores.
    for each in needed:
        marks.index_fill_(0, each.flatten(), True)
    is_kept = marks[:-1].view(batch, length)
    for is_read, _, _ in readers:
        is_kept |= is_read
    ranks = torch.nn.functional.pad(is_kept.flatten().cumsum(0), (1, 0))  # the kept positions before each one
    columns, starts, spans = numbers[0, :, 0], numbers[:, :1, 0], []
    for (seen, _), (_, *of_readers) in zip(found, readers, strict=True):
        sees, first, after = _ends(seen, 2)
        after = after * sees
        between = (columns >= first[..., None]) & (columns < after[..., None])
        conditions.append(((between & is_kept[:, None]) == seen).all())
        spans.append(ranks[torch.stack([first, after, *of_readers]) + starts].flatten(1).int())
    order = is_kept.flatten().argsort(descending=True, stable=True)
    kept, *holds = torch.stack([ranks[-1], *conditions]).tolist()
    if not all(holds):
        raise Unsupported(Cause.NOT_SKIPPED, "a mask has weights, or hides keys that lie between others")
    size = rounding(kept, total) if rounding else total
    order = order[:size] if size <= total else torch.nn.functional.pad(order, (0, size - total))
    spans = [each.index_select(1, order) for each in spans]
    for each in spans:
        if rounding:
            own = torch.arange(kept, size + 1, dtype=torch.int32, device=order.device)
            each[:, kept:] = own[:-1]
            each[1, kept:] = own[1:]
        else:
            each[3] = size  # The positions that are not kept read keys too.
    return Layout(batch, length, kept if rounding else total, is_kept, order, spans)


def pack(padded: torch.Tensor, axes: Axes, rank: int, layout: Layout) -> torch.Tensor:
    """It is broadcast first. The result has a batch of one."""
    padded = padded[(None,) * (rank - padded.dim())]
    padded = padded.expand(axes.sized(padded.shape, layout.batch, layout.length))
    if axes.batch in (None, axes.position):
        return padded.index_select(axes.position, layout.order)
    rows = padded.movedim(tuple(axes), (0, 1)).flatten(0, 1).index_select(0, layout.order)  # type: ignore[arg-type]
    return rows[None].movedim((0, 1), tuple(axes))  # type: ignore[arg-type]


def pack_labels(numbers: torch.Tensor, target: torch.Tensor, ignore_index: int, layout: Layout) -> torch.Tensor:
    """Each packed token's label, in a batch of one. `numbers` are from `labelled`, and have no position twice."""
    by_position = target.new_full((layout.batch * layout.length + 1,), ignore_index)
    by_position[numbers] = target
    labels = by_position.index_select(0, layout.order)
    labels[layout.kept :] = ignore_index
    return labels[None]


def unpack(packed: torch.Tensor, axes: Axes, layout: Layout) -> torch.Tensor:
    """With zeros at the positions that were not computed."""
    has_batch = axes.batch not in (None, axes.position)
    rows = packed.movedim(tuple(axes), (0, 1))[0] if has_batch else packed.movedim(axes.position, 0)  # type: ignore[arg-type]
    padded = rows.new_zeros(layout.batch * layout.length, *rows.shape[1:])
    padded = padded.index_copy_(0, layout.order[: layout.kept], rows[: layout.kept])
    if has_batch:
        return padded.unflatten(0, (layout.batch, layout.length)).movedim((0, 1), tuple(axes))
    return padded.movedim(0, axes.position)
