"""Whether an op treats each position of a batch on its own, found by running it on fake tensors.

The batch and the sequence get sizes that are large primes, so each shows in any tensor that the op makes. An op of
ATen's is local if every result still has each of them once, and it is of a kind that cannot mix along an axis without
changing that, or is told to work along another axis.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ... import _torch_private as private
from ..values import tensors_in

BATCH, LENGTH = 100_003, 100_019
_BY_SHAPE = """
    _to_copy clone detach alias zeros_like ones_like full_like empty_like masked_fill where
    permute transpose t expand unsqueeze squeeze slice select split split_with_sizes unbind cat stack
    view_as_real view_as_complex mm addmm bmm baddbmm native_layer_norm _fused_rms_norm
    sum mean var std var_mean amax amin max min argmax argmin any all prod logsumexp linalg_vector_norm
    hardswish hardswish_ softplus log_sigmoid_forward
""".split()
_BY_AXIS = "_softmax _log_softmax _safe_softmax cumsum sort topk flip roll gather scatter glu index_select".split()
_RESHAPES = ("view", "_unsafe_view")


class Axes(NamedTuple):
    """Where a tensor has its positions. One axis may be both, with a row's positions side by side."""

    batch: int | None  # None in a batch of one
    position: int

    def sized(self, shape: Sequence[Any], batch: Any, length: Any) -> tuple[Any, ...]:
        sizes = [batch if axis == self.batch else size for axis, size in enumerate(shape)]
        sizes[self.position] = batch * length if self.batch == self.position else length
        return tuple(sizes)

    def steps(self, shape: Sequence[Any]) -> tuple[Any, Any]:
        """The elements from one position to the next, and unless they share an axis, from one row to the next."""
        step = math.prod(shape[self.position + 1 :])
        return step, None if self.batch in (None, self.position) else math.prod(shape[self.batch + 1 :])


def after_reshape(axes: Axes, before: Sequence[Any], after: Sequence[Any], batch: Any, length: Any) -> Axes | None:
    """None if the positions no longer have whole axes."""

    def steps(own: Axes, shape: Sequence[Any]) -> tuple[Any, Any]:
        step, row_step = own.steps(shape)
        return step, step * length if row_step is None else row_step

    everywhere = range(len(after))
    candidates = (Axes(b, s) for s in everywhere for b in ([None] if axes.batch is None else everywhere))
    fitting = (each for each in candidates if each.sized(after, batch, length) == tuple(after))
    return next((each for each in fitting if steps(each, after) == steps(axes, before)), None)


def axes_in(shape: Sequence[int], has_batch: bool) -> Axes | None:
    """Of a shape with the primes. None unless it has each once, with no other factor."""
    batches, positions = ([axis for axis, size in enumerate(shape) if size and size % n == 0] for n in (BATCH, LENGTH))
    if (len(batches), len(positions)) != (has_batch, 1):
        return None
    axes = Axes(batches[0] if has_batch else None, positions[0])
    return axes if axes.sized(shape, BATCH, LENGTH) == tuple(shape) else None


class NotLocal(Exception):
    pass


def _has_positions(tensor: torch.Tensor) -> bool:
    return any(size and not (size % BATCH and size % LENGTH) for size in tensor.shape)


class OnlyLocal(private.DispatchMode):
    """It raises `NotLocal` at the first op that is not."""

    def __init__(self, has_batch: bool) -> None:
        super().__init__()
        self._has_batch = has_batch

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = op(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise NotLocal
        if op.namespace != "prim" and any(map(_has_positions, tensors_in((args, kwargs, results)))):
            found = [axes_in(each.shape, self._has_batch) for each in tensors_in(results)]
            given = dict(zip((each.name for each in private.op_schema(op).arguments), args, strict=False))
            if None in found or not self._is_local(op, given | (kwargs or {}), results):
                raise NotLocal
        return results

    def _is_local(self, op: Any, given: dict[str, Any], results: Any) -> bool:
        name, first = op.overloadpacket.__name__, next(iter(given.values()))
        if name == "constant_pad_nd":  # A cut at one end and a pad at the other would shift the positions.
            return not _has_positions(first.new_empty(first.shape[first.dim() - len(given["pad"]) // 2 :]))
        if torch.Tag.pointwise in op.tags or name in _BY_SHAPE:
            return True
        if name in ("index", "embedding"):  # They look rows up in a table.
            return not (_has_positions(first) or given.get("scale_grad_by_freq") or given.get("sparse"))
        if not (isinstance(first, torch.Tensor) and (axes := axes_in(first.shape, self._has_batch))):
            return False
        if name in _RESHAPES:
            return after_reshape(axes, first.shape, results.shape, BATCH, LENGTH) is not None
        along = private.leaves(given.get("dim", given.get("dims", None if name == "roll" else -1)))
        return name in _BY_AXIS and bool(along) and all(d is not None and d % first.dim() not in axes for d in along)
