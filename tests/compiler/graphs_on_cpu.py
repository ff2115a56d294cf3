"""A stand-in on the CPU for CUDA graphs and their pool. The same tests run against the real ones on a GPU.

Like those, a capture runs nothing, a replay uses the addresses of the capture, and freed memory is given out again.
Unlike those, it cannot build in a number that torch's C++ keeps in a temporary tensor, as it does a complex constant.
"""

import contextlib
import ctypes
import weakref
from unittest import mock

import torch
from torch._subclasses import FakeTensorMode
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from torch_hwsel import _torch_private as private

_UNIT = 64


def _at_its_address(tensor):
    storage = tensor.untyped_storage()
    memory = private.storage_at(storage.data_ptr(), tensor.device, storage.nbytes())
    with torch.inference_mode(False):
        return tensor.new_empty(0).set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def _tensors(function, tree):
    return _pytree.tree_map_only(torch.Tensor, function, tree)


class _Capture(TorchDispatchMode):
    def __init__(self, allocate):
        super().__init__()
        self.allocate, self.launches, self.fakes = allocate, [], FakeTensorMode()
        self.constants = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, op.name()
        if torch.is_inference_mode_enabled():  # Ops such as `reshape`, which may copy, then arrive whole.
            with self:
                if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        if name == "aten::lift_fresh":  # a Python number, as in `x[0] = 1`
            self.constants.append(args[0])
        only_lays_out = op.is_view or torch.Tag.inplace_view in op.tags or name == "aten::_unsafe_view"
        if only_lays_out or op.namespace == "prim" or str(kwargs.get("device")) == "meta":
            return op(*args, **kwargs)
        with self.fakes:  # This raises for an op that reads a value on the host.
            fake = _tensors(lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype), (args, kwargs))
            results = op(*fake[0], **fake[1])
        is_in_place = results is next(iter(fake[0]), None)
        results = args[0] if is_in_place else _tensors(self.allocate, results)
        fills = torch.are_deterministic_algorithms_enabled() and torch.utils.deterministic.fill_uninitialized_memory
        if "empty" not in name or fills:
            self.launches.append((op, *_tensors(_at_its_address, (args, kwargs, results))))
        return results

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for op, args, kwargs, places in self.launches:
                for place, value in zip(*map(private.leaves, (places, op(*args, **kwargs))), strict=True):
                    if isinstance(value, torch.Tensor) and value is not place:
                        place.copy_(value)


class GraphPool:
    def __init__(self, device):
        self._blocks, self._free = [], []

    @staticmethod
    def current_stream(device):
        return 0

    @staticmethod
    def empty_cache():
        """The blocks go with the pool."""

    def _allocate(self, like):
        if not (nbytes := like.untyped_storage().nbytes()):
            return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype)
        block = min((block for block in self._free if len(block) >= nbytes), key=len, default=None)
        if block is None:
            self._blocks.append(block := ctypes.create_string_buffer(b"\xff" * nbytes, -(-nbytes // _UNIT) * _UNIT))
        else:
            self._free.remove(block)
        lease = (ctypes.c_char * nbytes).from_buffer(block)
        weakref.finalize(lease, self._free.append, block)
        memory = torch.frombuffer(lease, dtype=torch.uint8).untyped_storage()
        return torch.empty(0, dtype=like.dtype).set_(memory, 0, like.shape, like.stride())

    @contextlib.contextmanager
    def capturing(self, is_random):
        with _Capture(self._allocate) as capture, mock.patch("torch.cuda.is_current_stream_capturing", lambda: True):
            yield capture.replay

    def capture(self, function, is_random):
        with self.capturing(is_random) as launch:
            function()
        return launch

    @property
    def nbytes(self):
        return sum(map(len, self._blocks))

    def fits(self):
        return True
