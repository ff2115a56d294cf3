"""Where `generate` reaches our loop. transformers has read the options, and chosen greedy search or sampling."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ... import _torch_private as private
from .. import active_call
from ..frontend import libraries
from ..routing.dispatcher import Dispatcher

# It gives a compiled model's dispatcher, and its name there for `generate`.
Finder = Callable[[torch.nn.Module], tuple[Dispatcher, str] | None]
BEFORE: list[Callable[[torch.nn.Module], None]] = []  # Each may compile the model.


def _in_place_of(find: Finder, theirs: Callable[..., Any]) -> Callable[..., Any]:
    @torch.compiler.disable
    @functools.wraps(theirs)
    def sample(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        for prepare in BEFORE:
            prepare(model)
        if not (found := find(model)):
            return theirs(model, *args, **kwargs)
        from . import decoder, loop

        owner, name = found
        own = owner.part(name, private.call_module, decoder.Decoder)
        return active_call.during(None, loop.generate, theirs, own, model, *args, **kwargs)

    return sample


@functools.cache
def install(find: Finder) -> None:
    """Now, or once the script imports transformers. Its public `custom_generate` would drop the call's streamer."""
    libraries.patch("transformers.generation.utils:GenerationMixin._sample", functools.partial(_in_place_of, find))
