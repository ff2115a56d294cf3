"""Evaluate a forest in ATen: one vectorized step for each height and role, on chunks that fit the cache."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from .. import _torch_private as private
from . import terms
from .program import FROM_CONSTANT, ROOT, Compiled

_GROUP = 4096  # instructions that are evaluated together
_CHUNK = 1 << 21  # values held at once


class _Step(NamedTuple):
    nodes: slice
    role: int
    left: torch.Tensor
    right: torch.Tensor
    parents: torch.Tensor


class _Group(NamedTuple):
    """Some trees. A table's rows are their nodes' terms, in the order of `steps`, and then their leaves'."""

    trees: slice
    steps: list[_Step]
    roots: torch.Tensor
    variables: torch.Tensor
    constants: torch.Tensor
    owners: torch.Tensor  # the node that reads each of `constants`


def _group(forest: Compiled, first_tree: int, end_tree: int, device: torch.device) -> _Group:
    def tensor(array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.ascontiguousarray(array)).to(device)

    first, end = forest.starts[[first_tree, end_tree]]
    keys = forest.heights[first:end] * 3 + (forest.instructions[first:end, 2] >> 4)
    order = np.argsort(keys, kind="stable")
    place = np.argsort(order)
    code, children, count = (forest.instructions[first:end][order], forest.children[first:end][order], len(order))

    inner = children >= 0
    constant = (np.stack([code[:, 2], code[:, 2] >> 2], 1) & 3) == FROM_CONSTANT
    variables, which = np.unique(code[:, :2][~inner & ~constant], return_inverse=True)
    rows, parents = np.zeros_like(children), np.zeros_like(order)
    rows[inner] = place[children[inner] - first]
    rows[~inner & ~constant] = count + which
    rows[constant] = count + len(variables) + np.arange(constant.sum())
    parents[rows[inner]] = np.nonzero(inner)[0]
    kinds, bounds = np.unique(keys[order], return_index=True)
    steps = [
        _Step(slice(a, b), int(kind % 3), tensor(rows[a:b, 0]), tensor(rows[a:b, 1]), tensor(parents[a:b]))
        for kind, (a, b) in zip(kinds, itertools.pairwise([*bounds.tolist(), count]), strict=True)
    ]
    roots = place[forest.starts[first_tree + 1 : end_tree + 1] - 1 - first]
    leaves = (variables, code[:, :2][constant], np.nonzero(constant)[0])
    return _Group(slice(first_tree, end_tree), steps, tensor(roots), *map(tensor, leaves))


def _chunks(
    forest: Compiled, constant_terms: torch.Tensor, x: torch.Tensor, with_slopes: bool
) -> Iterator[tuple[_Group, slice, torch.Tensor, list[torch.Tensor]]]:
    """For each group of trees and run of rows, the trees' values and, if asked, each step's slopes."""
    key = ("levels", x.device)
    if key not in forest.derived:
        cuts = np.unique(np.searchsorted(forest.starts, np.arange(0, forest.starts[-1], _GROUP))).tolist()
        spans = itertools.pairwise(sorted({*cuts, len(forest.starts) - 1}))
        with private.outside_transforms():
            forest.derived[key] = [_group(forest, first, end, x.device) for first, end in spans]
    variable_terms = terms.of_variables(x[:, : forest.variables])
    for group in forest.derived[key]:
        count = group.steps[-1].nodes.stop
        height = count + len(group.variables) + len(group.constants)
        width = max(1, _CHUNK // height)
        for rows in (slice(start, start + width) for start in range(0, len(x), width)):
            table, slopes = x.new_empty(height, len(x[rows])), []
            table[count : count + len(group.variables)] = variable_terms[:, rows][group.variables]
            table[count + len(group.variables) :] = constant_terms[group.constants, None]
            for step in group.steps:
                values = table.index_select(0, step.left).sub_(table.index_select(0, step.right))
                table[step.nodes] = terms.term(values, step.role)
                if with_slopes:
                    slopes.append(terms.slope(values, step.role))
            yield group, rows, table[group.roots], slopes


def walk(
    forest: Compiled, constants: torch.Tensor, x: torch.Tensor, y: torch.Tensor | None, grad: torch.Tensor | None
) -> torch.Tensor:
    return _evaluate(forest, constants, x, y) if grad is None else _gradient(forest, constants, x, y, grad)


def _evaluate(forest: Compiled, constants: torch.Tensor, x: torch.Tensor, y: torch.Tensor | None) -> torch.Tensor:
    """Each tree's values or, given `y`, its mean squared error."""
    trees = len(forest.starts) - 1
    if private.functorch_active():  # What is made from x must be mapped whenever an input is.
        x = x + sum(t[:0].sum() for t in (constants, x if y is None else y))
    out = x.new_empty(trees, len(x)) if y is None else x.new_zeros(trees)
    constant_terms, _ = terms.of_constants(constants, forest.on(x.device)[2])
    for group, rows, values, _ in _chunks(forest, constant_terms, x, with_slopes=False):
        if y is None:
            out[group.trees, rows] = values
        else:
            out[group.trees] += (values - y[rows]).square().sum(1)
    return out if y is None else out / len(x)


def _gradient(
    forest: Compiled, constants: torch.Tensor, x: torch.Tensor, y: torch.Tensor | None, grad: torch.Tensor
) -> torch.Tensor:
    """The constants' gradient, from that of `_evaluate`'s result."""
    constant_terms, constant_slopes = terms.of_constants(constants, forest.on(x.device)[2])
    sums = torch.zeros_like(constant_terms)
    for group, rows, values, slopes in _chunks(forest, constant_terms, x, with_slopes=True):
        flows = x.new_empty(group.steps[-1].nodes.stop, values.shape[1])
        flows[group.roots] = (
            grad[group.trees, rows] if y is None else (values - y[rows]) * (grad[group.trees, None] * 2 / len(x))
        )
        for step, step_slopes in zip(reversed(group.steps), reversed(slopes), strict=True):
            if step.role != ROOT:
                flows[step.nodes] = terms.chain(flows.index_select(0, step.parents), step_slopes)
        sums.index_add_(0, group.constants, flows.sum(1)[group.owners])
    return terms.chain(sums[:-1], constant_slopes)
