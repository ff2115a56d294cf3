"""What a type of device must offer to be compiled for."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..cudagraphs.graph_pool import GraphPool
from ..cudagraphs.in_place import Pool
from ..history import COMPILED


class Backend(NamedTuple):
    compile: Callable[[torch.fx.GraphModule, list[Any], torch.device], Callable[..., Any]]  # The inputs are fake.
    prepare: Callable[[], None] = lambda: None  # runs before Dynamo traces a function
    graph_pool: type[GraphPool] | None = None  # what captures compiled code, where that can be done
    shares_blocks: bool = True  # whether to compile repeated blocks once, at the price of a call for each
    skips_work: bool = False  # whether it has the ops that skip padding and logits
    route: str = COMPILED  # what its code counts as
    warm_up_runs: int = 0  # how often its code runs in some other way, before the way that then lasts
    recorder: type[Pool] | None = None  # Without a graph pool: what replays eager kernels, as fast as compiled code

    @property
    def in_place_pool(self) -> type[Pool] | None:
        return self.graph_pool or self.recorder
