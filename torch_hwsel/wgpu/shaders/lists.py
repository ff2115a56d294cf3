"""The list engine: the same float statements over the members of several lists of tensors, many to a launch."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from hwsel_kernels.runtime import layout

from ..device import tensors
from ..driver.buffers import Block
from ..driver.launch_record import PARAMETER_WORDS
from . import shader
from .shader import THREADS, Unsupported, word

_EACH = 4  # elements for a thread
_MOST_MEMBERS = 16  # in a launch. Each makes the shader longer to compile


class _Operand(NamedTuple):
    name: str
    dtype: torch.dtype | None  # None for numbers
    listed: bool  # there is one for each member
    whole: bool  # it has the member's elements, rather than one for them all
    written: bool


class _Member(NamedTuple):
    elements: int
    words: Sequence[int]
    blocks: Sequence[Block]


class _Form(NamedTuple):
    code: str
    operands: tuple[_Operand, ...]
    members: int


def _generate(form: _Form, writable: tuple[bool, ...]) -> str:
    """The words: each shared operand's, then for each member its last group, its count, and its operands'."""
    text = shared = find = loads = stores = ""
    slot = at = 0

    def bind(operand: _Operand, suffix: object) -> tuple[str, str]:
        nonlocal text, slot, at
        name, dtype, at = f"{operand.name}{suffix}", operand.dtype, at + 1
        if dtype is None:
            return f"{operand.name} = bitcast<f32>({word(at - 1)});", ""
        text += shader.both_ways(slot, name, dtype) if operand.written else shader.source(slot, name, dtype, "f", True)
        slot += 1
        place = word(at - 1) + (" + i" if operand.whole else "")
        return f"{operand.name} = load_{name}({place});", (
            f"store_{name}({place}, {operand.name});" if operand.written else ""
        )

    for operand in form.operands:
        shared += "" if operand.listed else bind(operand, "")[0]
    for member in range(form.members):
        find += f"if member < 0 && group < {word(at)} {{ member = {member}; count = {word(at + 1)}; }}"
        find += f"else if member < 0 {{ first = {word(at)}; }}\n"
        at += 2
        pairs = [bind(operand, member) for operand in form.operands if operand.listed]
        loads += f"case {member}: {{ {''.join(load for load, _ in pairs)} }}\n"
        stores += f"case {member}: {{ {''.join(store for _, store in pairs)} }}\n"
    return shader.program(
        text,
        f"""var member = -1; var first = 0u; var count = 0u; {find}
        {"".join(f"var {operand.name}: f32;" for operand in form.operands)} {shared}
        let start = (group - first) * {THREADS * _EACH}u;
        for (var i = start + thread; i < min(count, start + {THREADS * _EACH}u); i += {THREADS}u) {{
          switch member {{ {loads} default: {{}} }}
          {{ {form.code} }}
          switch member {{ {stores} default: {{}} }}
        }}""",
    )


def is_dense(x: torch.Tensor) -> bool:
    return x.is_contiguous() or x.permute(sorted(range(x.dim()), key=x.stride, reverse=True)).is_contiguous()


def _operand(name: str, value: Any, leaders: Sequence[torch.Tensor], written: bool, broadcasts: bool) -> _Operand:
    listed = isinstance(value, list)
    members = value if listed else [value]
    if listed and len(members) != len(leaders):
        raise Unsupported
    if not isinstance(members[0], torch.Tensor):
        return _Operand(name, None, listed, False, False)
    dtype = members[0].dtype
    if shader.letter(dtype) != "f" or {(t.dtype, t.device) for t in members} != {(dtype, leaders[0].device)}:
        raise Unsupported
    if members is leaders:
        return _Operand(name, dtype, True, True, written)
    whole = listed and [t.shape for t in members] == [t.shape for t in leaders]
    if whole:
        pairs = zip(members, leaders, strict=True)
        fits = all((a.is_contiguous() and b.is_contiguous()) or a.stride() == b.stride() for a, b in pairs)
    else:
        fits = not written and (broadcasts or not listed) and all(t.numel() == 1 for t in members)
    if not fits:
        raise Unsupported
    return _Operand(name, dtype, listed, whole, written)


def _words(values: Sequence[Any]) -> list[int]:
    if isinstance(values[0], torch.Tensor):
        return [t.storage_offset() for t in values]
    words = {value: shader.scalar_words(value, "f")[0] for value in set(values) if value}  # A set has only one zero.
    return [words.get(value) or shader.scalar_words(value, "f")[0] for value in values]


def _members(lists: Sequence[Sequence[Any]]) -> list[_Member]:
    """An optimizer step spends its time here, so each list is read in one go."""
    found = [each for each in lists if isinstance(each[0], torch.Tensor)]
    blocks = [*zip(*([*map(tensors.block_of, each)] for each in found), strict=True)]
    for number in (number for number, own in enumerate(blocks) if len(set(own)) < len(own)):
        _check_overlaps([each[number] for each in found])
    return [*map(_Member, map(torch.numel, lists[0]), zip(*map(_words, lists), strict=True), blocks)]


def _check_overlaps(found: Sequence[torch.Tensor]) -> None:
    for a, b in itertools.combinations(found, 2):
        if 0 < abs(a.data_ptr() - b.data_ptr()) < max(a.nbytes, b.nbytes):  # One thread would write what another reads.
            raise Unsupported


def _batches(members: list[_Member], width: int) -> Iterator[list[_Member]]:
    """Members that share a storage may overlap, so they go in separate launches, in turn."""
    batch: list[_Member] = []
    seen: set[Block] = set()
    for member in members:
        if len(batch) == width or not seen.isdisjoint(member.blocks):
            yield batch
            batch, seen = [], set()
        batch.append(member)
        seen.update(member.blocks)
    yield batch


def each(code: str, writes: str, broadcasts: bool = True, /, **operands: Any) -> None:
    """Run `code` on every element, with each operand as a variable, and store those named in `writes`.

    The first operand is a list of dense tensors. Another may be a list laid out like it, a list of numbers, a
    number, a one-element tensor or, if it `broadcasts`, a list of those. If it raises `Unsupported`, it wrote nothing.
    """
    leaders = next(iter(operands.values()))
    if not leaders or leaders[0].is_cpu or not all(map(is_dense, leaders)):
        raise Unsupported
    described = tuple(
        _operand(name, value, leaders, name in writes.split(), broadcasts) for name, value in operands.items()
    )
    shared, listed = ([operands[o.name] for o in described if o.listed == side] for side in (False, True))
    bound = [sum(o.dtype is not None and o.listed == side for o in described) for side in (False, True)]
    owner = tensors.block_of(leaders[0]).runtime
    room = min((owner.most_bindings - bound[0]) // bound[1], (PARAMETER_WORDS - len(shared)) // (2 + len(listed)))
    if room < 1:
        raise Unsupported

    _check_overlaps(found := [value for value in shared if isinstance(value, torch.Tensor)])
    common = _Member(0, [_words([value])[0] for value in shared], [*map(tensors.block_of, found)])
    width = min(room, _MOST_MEMBERS, layout.power_of_two(len(leaders)))
    form, launches = _Form(code, described, width), []
    for batch in _batches(_members(listed), width):
        words, blocks, groups = [*common.words], [*common.blocks], 0
        for member in batch + [batch[0]._replace(elements=0)] * (width - len(batch)):
            groups += -(-member.elements // (THREADS * _EACH))
            words += (groups, member.elements, *member.words)
            blocks += member.blocks
        if groups:
            launches.append((owner.prepare(_generate, form, (True,) * len(blocks), words, groups), blocks))
    for name in writes.split():  # torch leaves this to the kernels of ops on lists.
        torch.autograd.graph.increment_version(operands[name])
    owner.launch_together(launches)
