"""A checkpoint keeps what its random ops have drawn. To draw it again would need the generator to be rewound.

torch counts attention among those ops, with or without dropout.
"""

import operator

import torch
from torch.fx import Graph
from torch.utils.checkpoint import CheckpointPolicy


def rewrite(graph: Graph) -> None:
    for node in graph.nodes:
        if "recompute" in node.meta and torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            for each in (node, *(user for user in node.users if user.target is operator.getitem)):
                each.meta["recompute"] = CheckpointPolicy.MUST_SAVE
