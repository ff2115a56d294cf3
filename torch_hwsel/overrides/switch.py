"""Turn the overrides on and off.

Each call leaves an entry, and the latest entry that speaks of a part decides it. A block that ends takes
its own entry away, so blocks may end in any order, as they do in threads.
"""

import re
import threading
import weakref
from collections.abc import Iterable
from contextlib import ContextDecorator
from dataclasses import dataclass
from typing import Any

import torch

from .. import _torch_private as private
from .._dispatch import cpp
from . import attention, cards, conv, fused_attention, loss, matmul, norm

_TABLES = {
    "attention": attention.OVERRIDES + fused_attention.OVERRIDES,
    "norm": norm.OVERRIDES,
    "loss": loss.OVERRIDES,
    "conv": conv.OVERRIDES,
}
_PARTS = ("matmul float32", "matmul half", *_TABLES)  # a part's name starts with its group's
_GROUPS = tuple(dict.fromkeys(part.split()[0] for part in _PARTS))


@dataclass(eq=False)
class _Entry:
    parts: dict[str, bool]
    owner: "weakref.ref[_Switch]"
    thread: int
    is_block: bool = False

    @property
    def is_settled(self) -> bool:
        """Whether it is a plain call for good."""
        return not self.is_block and self.owner() is None


ON: set[str] = set()  # the parts that are on
_lock = threading.RLock()
_entries: list[_Entry] = []
_library: torch.library.Library | None = None


class _Switch(ContextDecorator):
    def __init__(self, enabled: bool, parts: dict[str, bool]) -> None:
        if not isinstance(enabled, bool):
            name = type(self).__name__
            raise TypeError(f"{name} takes True or False, not {enabled!r}. As a decorator, write @{name}()")
        self._parts = parts
        self._add(is_block=False)

    def __enter__(self) -> None:
        with _lock:
            self._withdraw_the_call()
            self._add(is_block=True)

    def __exit__(self, *exception: object) -> None:
        with _lock:
            thread, blocks = threading.get_ident(), [e for e in _entries if e.is_block and e.owner() is self]
            entry = ([e for e in blocks if e.thread == thread] or blocks)[-1]
            # What its thread set inside the block, for the parts that the block set, ends with it.
            for later in _entries[_entries.index(entry) :]:
                if later.thread == entry.thread and not later.is_block:
                    later.parts = {part: on for part, on in later.parts.items() if part not in entry.parts}
            _entries.remove(entry)
            _apply()

    def __call__(self, function: Any) -> Any:
        with _lock:  # A decorator acts when the function runs, not where it is defined.
            self._withdraw_the_call()
            _apply()
        return super().__call__(function)

    def _withdraw_the_call(self) -> None:
        _entries[:] = [e for e in _entries if e.is_block or e.owner() is not self]

    def _add(self, is_block: bool) -> None:
        with _lock:
            if len(_entries) > 1 and all(e.is_settled and e.thread == _entries[-1].thread for e in _entries[-2:]):
                last = _entries.pop()  # Calls in a loop must not pile up.
                _entries[-1].parts = _entries[-1].parts | last.parts
            _entries.append(_Entry(self._parts, weakref.ref(self), threading.get_ident(), is_block))
            _apply()


class accelerate(_Switch):
    """Put our kernels behind torch's own ops, wherever they win. Results stay as accurate.

    `only` and `skip` take one group or several: matmul, attention, norm, loss and conv. Turning some on
    turns the others off, and turning some off leaves the others as they are.

    It acts on the whole process from the moment of the call. As a context manager it puts the earlier
    setting back on exit, so a `backward()` after the block runs at torch's speed.

    >>> with accelerate(skip="conv"):
    ...     y = torch.ones(4, 4) @ torch.ones(4, 4)
    """

    def __init__(
        self, enabled: bool = True, *, only: str | Iterable[str] | None = None, skip: str | Iterable[str] | None = None
    ) -> None:
        chosen = _groups(_GROUPS if only is None else only, "only") - _groups(skip or (), "skip")
        selection = {part: part.split()[0] in chosen for part in _PARTS}
        super().__init__(enabled, selection if enabled else {part: False for part in _PARTS if selection[part]})


class fast_fp32(_Switch):
    """Run large float32 matrix products on tensor cores, at float32's accuracy: one part of `accelerate`.

    It acts on the whole process from the moment of the call. As a context manager it puts the
    earlier setting back on exit, so a `backward()` after the block runs at torch's speed.

    >>> with fast_fp32():
    ...     y = torch.ones(4, 4) @ torch.ones(4, 4)
    """

    def __init__(self, enabled: bool = True) -> None:
        super().__init__(enabled, {"matmul float32": enabled})


def _groups(names: str | Iterable[str], argument: str) -> set[str]:
    listed = (
        names if isinstance(names, Iterable) and not isinstance(names, str) else re.findall(r"[^\s,;]+", str(names))
    )
    groups = {str(name).strip().lower() for name in listed}
    if unknown := sorted(groups.difference(_GROUPS)):
        raise ValueError(f"accelerate: {argument} has the unknown group {unknown[0]!r:.40}. Use {', '.join(_GROUPS)}")
    return groups


def groups_on() -> tuple[str, ...]:
    return tuple(group for group in _GROUPS if any(part.startswith(group) for part in ON.copy()))


def _apply(again: bool = False) -> None:
    global _library
    wanted = frozenset(part for part, on in {k: v for e in _entries for k, v in e.parts.items()}.items() if on)
    if wanted == ON and not again:
        return
    cpp.uninstall()
    if _library is not None:
        private.unregister(_library)
    ON.symmetric_difference_update(ON ^ wanted)
    _library = torch.library.Library("aten", "IMPL") if wanted else None
    if _library is not None:
        overrides = [*matmul.overrides("matmul float32" in wanted, "matmul half" in wanted)]
        overrides += [override for part in wanted & _TABLES.keys() for override in _TABLES[part]]
        with private.overriding_kernels():
            for backend in _backends():
                for override in overrides:
                    override.install(_library, backend)


def _install_again() -> None:
    with _lock:
        _apply(again=True)


cpp.when_loaded(_install_again)
cards.when_none_gains.append(_install_again)


def _backends() -> list[str]:
    """The dispatch keys to override. With none, torch's calls cost what they did."""
    return ["CUDA"] if cards.may_gain() else []
