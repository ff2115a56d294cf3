"""When compiled code must not run: something needs to see torch's own ops, or will run them again."""

import torch

from ... import _torch_private as private
from ..reasons import Cause, Reason


def fallback_reason() -> Reason | None:
    if private.saved_tensors_are_hooked():
        return Reason(Cause.CHECKPOINT, "it is in a checkpoint, or under other hooks on saved tensors")
    if private.functorch_active() or private.forward_ad_active():
        return Reason(Cause.TRANSFORM, "torch.func or forward-mode AD is transforming it")
    if private.in_autograd_function():
        return Reason(Cause.CHECKPOINT, "it is in a reentrant checkpoint, another autograd.Function or a backward pass")
    if private.dispatch_mode_active() or private.is_tracing():
        return Reason(Cause.TRANSFORM, "a tracer or a dispatch mode is watching it")
    if private.function_mode_active():
        return Reason(Cause.TRANSFORM, "a torch function mode is watching it")
    if torch.is_anomaly_enabled():
        return Reason(Cause.TRANSFORM, "anomaly detection is on")
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return Reason(Cause.TRANSFORM, "the script is capturing a CUDA graph")
    return None
