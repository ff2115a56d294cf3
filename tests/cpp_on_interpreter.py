"""Run the C++ dispatch cache and launcher.c without a GPU: a fake driver hands each launch to Triton's interpreter."""

import atexit
import ctypes
import functools
import shutil
import subprocess
import tempfile
import traceback
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from hwsel_kernels.runtime import _private, compiler, native
from hwsel_kernels.runtime.plan import Descriptor, Pointer, Scalar, leaves
from torch_hwsel import _torch_private
from torch_hwsel._dispatch import cpp

LOADED = []  # A function's handle is its place here. Only the types and constants of these launches are used.


def fake_driver():
    """fake_cuda.c, built. launcher.c opens it in place of NVIDIA's driver."""
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    path, source = Path(folder, "fake_cuda.so"), Path(__file__).parent / "kernels" / "fake_cuda.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", path, source], check=True)
    build = _private.build_module
    _private.build_module = lambda text, name: build(text.replace("libcuda.so.1", str(path)), name)
    driver = ctypes.CDLL(str(path))
    _torch_private.current_stream_in_c = lambda: driver.current_stream
    return driver


def _load(launch, device):
    def type_of(arg):
        number = arg.example if isinstance(arg, Scalar) else arg
        return "constexpr" if arg is None else "fp32" if isinstance(number, float) else "i64"

    types = [*map(type_of, leaves(launch.args)), *("constexpr" for _ in leaves(launch.constants))]
    maps = [(0, a.base.dtype.itemsize, 0, list(a.block)) for a in launch.args if isinstance(a, Descriptor)]
    LOADED.append(launch)
    return _private.Loaded(len(LOADED) - 1, 32, 0, types, maps)


def _tensor_at(address, dtype):
    """The interpreter reads and writes by address, so one element stands for the whole."""
    if not address:
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer((ctypes.c_char * dtype.itemsize).from_address(address), dtype=dtype)


def _argument(like, parameters):
    def read(kind=ctypes.c_int64):
        return kind.from_address(next(parameters)).value

    if isinstance(like, tuple):
        return tuple(_argument(item, parameters) for item in like)
    if isinstance(like, Pointer):
        return _tensor_at(read(), like.dtype)
    if isinstance(like, Descriptor):
        start = (ctypes.c_int64 * 3).from_address(next(parameters))[2]  # as fake_cuda.c encodes a map
        shape, strides = ([read() for _ in like.block] for _ in range(2))
        return TensorDescriptor(_tensor_at(start, like.base.dtype), shape, strides, list(like.block))
    number = like.example if isinstance(like, Scalar) else like
    return None if like is None else read(ctypes.c_float) if isinstance(number, float) else read()


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int64, ctypes.c_uint, ctypes.POINTER(ctypes.c_void_p))
@_torch_private.hidden_from_dynamo
def _interpret(function, programs, parameters):
    try:
        launch = LOADED[function]
        args = _argument(launch.args, (parameters[at] for at in range(256)))
        with np.errstate(all="ignore"):
            launch.kernel[(programs,)](*args, *launch.constants, **compiler.options(launch))
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


@functools.cache
def install():
    driver = fake_driver()
    ctypes.c_void_p.in_dll(driver, "on_launch").value = ctypes.cast(_interpret, ctypes.c_void_p).value
    real = native.launcher()

    def run(packed, values, index, stream):
        real.run(packed, values, 0, 0)

    native.launcher = lambda: SimpleNamespace(run=run, play_address=real.play_address)
    native.load, _private.current_stream, cpp.BACKEND = _load, lambda index: 0, "CPU"
