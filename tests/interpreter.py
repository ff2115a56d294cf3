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
