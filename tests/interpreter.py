"""Spare Triton's interpreter the work that changes no result, which is three quarters of its time."""

import dataclasses

from triton.runtime import interpreter


def speed_up():
    # It computes an overflow check for each integer operation, and then drops it.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # It patches triton.language again on each call of a function. Once a launch for each module is enough.
    patched, patch, launch = set(), interpreter._patch_lang, interpreter.GridExecutor.__call__

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = lambda *args, **kwargs: (patched.clear(), launch(*args, **kwargs))[1]


def multiply_symmetrically(monkeypatch):
    """Tensor cores round an entry alike wherever it lies in a block, and NumPy's float32 product does not."""

    def dot(self, a, b, total, *options):
        product = (a.data.astype("float64") @ b.data.astype("float64")).astype(total.data.dtype)
        return interpreter.TensorHandle(product + total.data, total.dtype.scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)
