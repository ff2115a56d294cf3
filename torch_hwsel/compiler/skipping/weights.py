"""Copy on write, for the weights that a skipped output would be computed from.

While a script holds such an output, the weights have a subclass that sees torch's functions. The first one that could
lead to a change, such as reading `.grad` or `.data`, copies them and gives them their own class back. `Trainer` drops
its outputs before the backward, so it never pays for a copy.
"""

import collections
import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ... import _torch_private as private
from ...errors import HwselError

_HARMLESS = {*"shape dtype device layout ndim requires_grad itemsize size dim numel stride element_size".split()}
_HARMLESS |= {"__len__", "__hash__", "_version"}
_lock = threading.RLock()
_watches: "weakref.WeakSet[Watch]" = weakref.WeakSet()
_armed: dict[int, torch.Tensor] = {}


class LostError(HwselError, RuntimeError):
    """A skipped output can no longer be computed."""


class _Watched:
    plain: type

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.plain(*args, **kwargs)  # A copy is made by `type(weight)(...)`.

    @classmethod
    @private.hidden_from_dynamo
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function.__self__ if function.__name__ == "__get__" else function, "__name__", "")
        if not (name in _HARMLESS or name.startswith("is_")):
            touched = [each for each in private.leaves((args, kwargs)) if isinstance(each, _Watched)]
            _copy(touched)
            if touched and len(types) > 1:
                return function(*args, **kwargs or {})
        with private.without_subclasses():
            return function(*args, **kwargs or {})


_CLASSES: dict[type, type] = {
    plain: type(plain.__name__, (_Watched, plain), {"plain": plain}) for plain in private.PLAIN_TYPES
}


def _states(tensors: list[torch.Tensor]) -> list[tuple[int, int]]:
    """Each one's count of changes, and its address."""
    return [*zip(private.versions(tensors), map(torch.Tensor.data_ptr, tensors), strict=True)]


class Watch:
    """Some tensors as they were at one time. Calls between which none of them has changed share one."""

    def __init__(self, tensors: dict[int, torch.Tensor], versions: list[tuple[int, int]]) -> None:
        self.tensors, self.versions = tensors, versions
        self.copies: dict[int, torch.Tensor] = {}
        self.users: list[weakref.WeakMethod[Callable[[], Any]]] = []  # Each computes what needs the tensors.
        weakref.finalize(self, _arm_again).atexit = False

    def as_they_were(self) -> dict[int, torch.Tensor]:
        with private.without_subclasses():
            now = zip(self.tensors, self.versions, _states([*self.tensors.values()]), strict=True)
            if any(was != version and key not in self.copies for key, was, version in now):
                raise LostError(
                    "this output was skipped, and the weights that it needs have since been changed or freed. Read "
                    "it before that change, or call hw.compile(model, enabled=False) first"
                )
            return {key: self.copies[key] if key in self.copies else t.detach() for key, t in self.tensors.items()}


def watch(tensors: Sequence[torch.Tensor], user: Callable[[], Any]) -> Watch:
    """`user` is a method that computes all that needs them. It is called if their copies would pile up."""
    _watch_optimizers()
    by_id = dict(zip(map(id, tensors), tensors, strict=True))
    versions = _states([*by_id.values()])
    with _lock:
        same = (w for w in _watches if not w.copies and w.versions == versions and [*w.tensors] == [*by_id])
        _watches.add(found := next(same, None) or Watch(by_id, versions))
        found.users = [*(each for each in found.users if each()), weakref.WeakMethod(user)]
    return found


def _copy(touched: Iterable[Any]) -> None:
    """Weights that learn change together, so one of them stands for all."""
    with _lock, private.without_subclasses(), torch.no_grad():
        tensors, watches = {id(each): each for each in touched}, [*_watches]
        if any(each.requires_grad for each in tensors.values()):
            tensors |= {key: each for key, each in _armed.items() if each.requires_grad}
            for older in watches:
                if not older.copies.keys().isdisjoint(tensors):
                    _settle(older)
        batches = collections.defaultdict(list)
        for each in tensors.values():
            batches[each.dtype, each.device].append(each)
        for batch in batches.values():
            for tensor, copy in zip(batch, private.clone_all(batch), strict=True):
                for each in watches:
                    if id(tensor) in each.tensors and each in _watches:
                        each.copies.setdefault(id(tensor), copy)
        _disarm(tensors)


def _settle(older: Watch) -> None:
    """A script that keeps every step's outputs would otherwise keep every step's weights."""
    for user in older.users:
        if compute := user():
            compute()
    older.copies, older.users = {}, []
    _watches.discard(older)


def _disarm(keys: Iterable[int]) -> None:
    for key in keys:
        if isinstance(tensor := _armed.pop(key, None), _Watched):
            tensor.__class__ = tensor.plain


def are_watched() -> bool:
    """Whether the script holds any skipped output."""
    return bool(_watches)


def disarm() -> None:
    """For a call under Dynamo, whose guards expect the plain classes."""
    if _armed:
        with _lock:
            _disarm([*_armed])


def arm() -> None:
    if _watches:
        with _lock:
            for each in [*_watches]:
                for key, tensor in each.tensors.items():
                    if key not in each.copies and (watched := _CLASSES.get(type(tensor))):
                        tensor.__class__, _armed[key] = watched, tensor


@private.hidden_from_dynamo
def _arm_again() -> None:
    with _lock:
        if _armed:
            disarm()
            arm()


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(before_a_step)


@private.hidden_from_dynamo
def before_a_step(*args: Any) -> None:
    """A compiled function may step an optimizer, while nothing is armed."""
    arm()
