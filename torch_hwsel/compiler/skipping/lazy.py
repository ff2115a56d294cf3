"""A tensor whose values are computed when an op first needs them. Autograd treats it as it does any other."""

import functools
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F

from ... import _torch_private as private
from .partial import COPIES, Partial

_GRAD: Any = torch.Tensor.grad
_NEED_MEMORY = "numpy tolist data_ptr untyped_storage storage __array__ __dlpack__ __reduce_ex__ __repr__ __format__"


class _Thread(threading.local):
    is_trusting = False  # The running function has been found to need no more than the known values.


_thread = _Thread()


class Late:
    """What a lazy tensor knows. Tensors that are derived from it hold this, and not the tensor with its history."""

    def __init__(self, compute: Callable[[], torch.Tensor], partial: Partial | None = None) -> None:
        self._compute: Callable[[], torch.Tensor] | None = compute
        self._value: torch.Tensor | None = None
        self._derived: list[weakref.ref[Late]] = []
        self.partial = partial

    def is_computed(self) -> bool:
        return self._value is not None

    def value(self) -> torch.Tensor:
        if self._compute:
            self.assign(self._compute())
        assert self._value is not None
        return self._value

    def assign(self, value: torch.Tensor) -> None:
        self._value, self._compute, self.partial = value, None, None
        for each in self._derived:  # A cast must not see what is written from now on.
            if derived := each():
                derived.value()

    def derive(self, op: Callable[[torch.Tensor], torch.Tensor], partial: Partial | None) -> "Late":
        self._derived.append(weakref.ref(derived := Late(lambda: op(self.value()), partial)))
        return derived

    def for_reading(self) -> torch.Tensor:
        is_enough = self.partial and (_thread.is_trusting or self.partial.is_whole())
        return self.partial.values if self.partial and is_enough else self.value()


class Lazy(torch.Tensor):
    late: Late
    # For an output of the graph, what gives the same tensor in a graph that has all its uses.
    in_full: Callable[[], torch.Tensor] | None = None
    retained: torch.Tensor | None = None  # that tensor, if the script has asked it to retain its gradient
    anchor: torch.Tensor | None = None  # an input that a backward pass reaches through its node

    @classmethod
    def of(
        cls, late: Late, shape: Any, strides: Any, dtype: torch.dtype, device: torch.device, offset: Any = 0
    ) -> "Lazy":
        lazy: Lazy = private.without_memory(cls, shape, strides, offset, dtype=dtype, device=device)
        lazy.late = late
        return lazy

    def _without_computing(self, op: Any, args: Any, kwargs: Any) -> torch.Tensor | None:
        """Accelerate casts every output, and DDP may clone them."""
        if kwargs.get("device", self.device) != self.device:
            return None
        kwargs, partial = {name: each for name, each in kwargs.items() if name != "device"}, self.late.partial
        if moved := partial and partial.moved(op, args, kwargs):
            like = moved.values
        elif op.overloadpacket in COPIES:
            like = op(torch.empty_strided(self.shape, self.stride(), dtype=self.dtype, device="meta"), **kwargs)
        else:
            return op(partial.values, *args, **kwargs) if partial and partial.is_enough_for(op, args, kwargs) else None
        late = self.late.derive(lambda value: op(value, *args, **kwargs), moved)
        return Lazy.of(late, like.shape, like.stride(), like.dtype, self.device, like.storage_offset())

    @classmethod
    @private.hidden_from_dynamo
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if op is torch.ops.aten.mul.Tensor and type(args[1]) is Lazy and args[1].late.partial:
            args = args[::-1]
        if (
            args
            and isinstance(first := args[0], Lazy)
            and not (first.late.is_computed() or is_among((args[1:], kwargs)))
        ):
            if (result := first._without_computing(op, args[1:], kwargs)) is not None:
                return result
        is_reading = not (private.op_schema(op).is_mutable or op.is_view)

        def unwrap(value: Any) -> Any:
            return (
                value if not isinstance(value, Lazy) else value.late.for_reading() if is_reading else value.late.value()
            )

        results = op(*private.map_leaves(unwrap, args), **private.map_leaves(unwrap, kwargs))
        if torch.Tag.inplace_view in op.tags and isinstance(args[0], Lazy):
            return private.with_same_layout(op, args, kwargs, args[0])
        return results

    @classmethod
    @private.hidden_from_dynamo
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """The loss did not go through this tensor, so what watches its gradient must watch `in_full()`."""
        kwargs, first = kwargs or {}, args[0] if args else None
        with private.without_subclasses():
            if function is torch.autograd.grad:
                return _gradients(*args, **kwargs)
            if isinstance(first, Lazy) and first.in_full and first.requires_grad and private.versions([first]) == [0]:
                if function is torch.Tensor.register_hook:
                    return first.in_full().register_hook(*args[1:], **kwargs)
                if function is torch.Tensor.retain_grad:
                    return _retain(first)
            if function is F.cross_entropy and isinstance(first, Lazy) and (partial := first.late.partial):
                _thread.is_trusting = partial.is_enough_for_loss(args[1], kwargs.get("ignore_index", -100))
                try:
                    return function(*args, **kwargs)
                finally:
                    _thread.is_trusting = False
            if function == torch.Tensor.data.__set__ and isinstance(first, Lazy):  # type: ignore[attr-defined]
                return first.late.assign(args[1].detach())
            return function(*args, **kwargs)

    def computed(self) -> torch.Tensor:
        return self.late.value().detach().requires_grad_(self.requires_grad)

    @property
    def grad(self) -> Any:
        return _GRAD.__get__(self if self.retained is None else self.retained)

    @grad.setter
    def grad(self, value: Any) -> None:
        _GRAD.__set__(self if self.retained is None else self.retained, value)

    @property
    def __cuda_array_interface__(self) -> Any:
        return self.computed().__cuda_array_interface__

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.computed().__deepcopy__(memo)


def _on_computed(name: str) -> Callable[..., Any]:
    return private.hidden_from_dynamo(lambda self, *args, **kwargs: getattr(self.computed(), name)(*args, **kwargs))


for _name in _NEED_MEMORY.split():
    setattr(Lazy, _name, _on_computed(_name))


def _retain(lazy: Lazy) -> None:
    assert lazy.in_full
    lazy.retained = lazy.in_full()
    lazy.retained.retain_grad()


def _gradients(outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    """`torch.autograd.grad`. The gradient of a graph's lazy output is caught as the pass goes by its full form."""
    caught: dict[int, torch.Tensor] = {}
    roots = {i: each for i, each in enumerate(inputs) if isinstance(each, Lazy) and each.in_full and each.requires_grad}
    if not roots:
        return torch.autograd.grad(outputs, inputs, *args, **kwargs)
    hooks = [each.in_full().register_hook(functools.partial(caught.__setitem__, i)) for i, each in roots.items()]  # type: ignore[misc]
    try:
        asked: Any = [roots[i].anchor if i in roots else each for i, each in enumerate(inputs)]
        options: Any = kwargs | {"allow_unused": True}
        found = torch.autograd.grad(outputs, asked, *args, **options)
    finally:
        for hook in hooks:
            hook.remove()
    gradients = tuple(caught.get(i) if i in roots else each for i, each in enumerate(found))
    if kwargs.get("materialize_grads"):
        return tuple(torch.zeros_like(x) if each is None else each for each, x in zip(gradients, inputs, strict=True))
    if not kwargs.get("allow_unused") and any(each is None for each in gradients):
        raise RuntimeError("One of the differentiated Tensors appears to not have been used in the graph")
    return gradients


def is_among(value: Any, depth: int = 3) -> bool:
    """Whether it is lazy, or a container that holds such a tensor."""
    if isinstance(value, torch.Tensor) or not depth:
        return type(value) is Lazy
    parts: Iterable[Any] = (
        value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    )
    return any(is_among(each, depth - 1) for each in parts)
