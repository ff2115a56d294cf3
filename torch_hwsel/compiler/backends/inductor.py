"""Inductor, set to give eager mode's results."""

import functools
from typing import Any

import torch

from ... import _torch_private as private
from .. import passes


def compile(graph: torch.fx.GraphModule, inputs: list[Any], device: torch.device, **settings: Any) -> Any:
    rewrite = functools.partial(passes.run, passes.Stage.JOINT, device)
    return private.compile_with_inductor(
        graph,
        inputs,
        fallback_random=True,  # Random ops draw what they would draw eagerly.
        emulate_precision_casts=True,  # A cast to a half type still rounds.
        joint_custom_pre_pass=private.inductor_pass(rewrite, passes.kernels.cache_key(device)),
        **settings,
    )
