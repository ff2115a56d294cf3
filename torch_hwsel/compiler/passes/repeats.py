"""transformers repeats the key heads for a mask's sake. Our kernels take them as they are."""

from collections.abc import Callable
from typing import Any

from torch.fx import Node

from ... import _torch_private as private

_ALL = slice(None)
_STEPS = (("view", "reshape", "flatten", "_reshaped"), ("expand", "expand_as"), ("unsqueeze", "getitem"))  # last first


def _shape(node: Node) -> tuple[Any, ...]:
    return tuple(map(private.expression, node.meta["example_value"].shape))


def before_repeats(key: Node, may_use: Callable[[Node], bool] = lambda node: True) -> Node:
    """The [batch, heads, length, width] tensor of which `key` has each head several times, or else `key`."""
    chain = [key]
    for names in _STEPS:
        node, source = chain[-1], next(iter(chain[-1].args), None)
        if not (
            getattr(node.target, "__name__", node.target) in names and isinstance(source, Node) and may_use(source)
        ):
            return key
        chain.append(source)
    _, repeated, widened, source = chain
    if widened.args[1:] not in ((2,), ((_ALL, _ALL, None, _ALL, _ALL),)) or len(shape := _shape(source)) != 4:
        return key
    is_repeat = (
        _shape(repeated)[:2] + _shape(repeated)[3:] == shape
        and _shape(key)[:1] + _shape(key)[2:] == shape[:1] + shape[2:]
    )
    return source if is_repeat else key
