"""Merges pointwise launches into the pointwise launch or the reduction that reads their results.

It works on a record of launches, so it needs to know no op: each launch brings its own formula and strides. A merged
value is still rounded to its dtype, so the results are those of the separate launches.
"""

import collections
import itertools
import re
import struct
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch

from hwsel_kernels.runtime import layout
from hwsel_kernels.runtime.layout import Axis

from ..driver.launch_record import PARAMETER_WORDS, Launch, LaunchRecord
from ..shaders import pointwise, reduction, shader
from ..shaders.pointwise import NAMES, Formula

_MOST_TENSORS = 12  # that a merged launch reads
_MOST_STEPS = 48


class _Tensor(NamedTuple):
    slot: int
    dtype: torch.dtype
    offset: int


class _Step(NamedTuple):
    formula: Formula
    inputs: tuple[int | tuple[int, int], ...]  # each the place of one of the loop's tensors, or a number's two words


class _Loop(NamedTuple):
    """What a launch computes. Its first tensor is the result, whose stride is 0 along the axes that it folds."""

    axes: list[Axis]  # fastest first, with a stride for each tensor
    tensors: list[_Tensor]
    steps: dict[int, _Step]  # for the tensors that are computed. The others are loaded.

    def loaded(self) -> list[int]:
        return [place for place in range(len(self.tensors)) if place not in self.steps]

    def access(self, place: int) -> tuple[_Tensor, list[int]]:
        return self.tensors[place], [axis.strides[place] for axis in self.axes]


def _take(words: Iterator[int], count: int) -> list[int]:
    return [*itertools.islice(words, count)]


def _take_axes(words: Iterator[int], rank: int, tensors: int) -> list[Axis]:
    """The inverse of `layout.columns`."""
    columns = [_take(words, rank) for _ in range(1 + tensors)]
    return [Axis(size, tuple(strides)) for size, *strides in zip(*columns, strict=True) if size != 1]


def _loop(launch: Launch, slots: list[int]) -> _Loop | None:
    """Read back from the launch's parameters. None for one that cannot be merged."""
    form, words = launch.form, iter(struct.unpack(f"{PARAMETER_WORDS}I", launch.parameters))
    if type(form) is pointwise.Form:
        # Merging changes the order of the elements, and with it their numbers `i`.
        if form.whole or form.settings or form.formula.scatters or re.search(r"\b(i|fault)\b", form.formula.code):
            return None
        _, *offsets = _take(words, 1 + len(slots))
        axes = _take_axes(words, form.rank, len(slots))
    elif type(form) is reduction.Form:
        offsets = [0, *_take(words, 3 + len(slots))[4:]]
        kept, folded = (_take_axes(words, rank, len(slots) - 1) for rank in (form.kept_rank, form.folded_rank))
        of_result = [*layout.dense_strides([axis.size for axis in kept], range(len(kept))), *[0] * len(folded)]
        axes = [Axis(axis.size, (stride, *axis.strides)) for axis, stride in zip(kept + folded, of_result, strict=True)]
    else:
        return None
    if any(axis.size == 0 for axis in axes):
        return None
    places = itertools.count(1)
    inputs = tuple(next(places) if dtype else (next(words), next(words)) for dtype in form.dtypes[1:])
    tensors = [*map(_Tensor, slots, filter(None, form.dtypes), offsets)]
    return _Loop(axes, tensors, {0: _Step(form.formula, inputs)})


def _dense_span(axes: list[Axis], place: int) -> int | None:
    """The number of elements, if the axes visit each of that tensor's once and leave no gaps."""
    region = 1
    for axis in sorted(axes, key=lambda axis: axis.strides[place]):
        if axis.strides[place] != region:
            return None
        region *= axis.size
    return region


def _joint_axes(loop: _Loop, place: int, producer: _Loop) -> list[Axis] | None:
    """The loop's axes, split until each lies within one of the producer's, with the strides of its inputs added."""
    joint = []
    for size, strides in loop.axes:
        while size > 1:
            step = strides[place]
            within = next(axis for axis in producer.axes if axis.strides[0] <= step < axis.strides[0] * axis.size)
            start, end = within.strides[0], within.strides[0] * within.size
            part = min(size, end // step)
            if step % start or end % step or size % part or (end // step) % part:
                return None
            joint.append(Axis(part, strides + tuple(s * (step // start) for s in within.strides[1:])))
            size, strides = size // part, tuple(s * part for s in strides)
    return joint


def _merged(loop: _Loop, slot: int, producer: _Loop) -> _Loop | None:
    """`loop`, computing what `producer` would have stored in `slot`."""
    place, *others = (place for place in loop.loaded() if loop.tensors[place].slot == slot)
    region = _dense_span(producer.axes, 0)
    if others or loop.tensors[place] != producer.tensors[0] or not region or _dense_span(loop.axes, place) != region:
        return None
    if (axes := _joint_axes(loop, place, producer)) is None:
        return None
    formula, inputs = producer.steps[0]
    inputs = tuple(len(loop.tensors) - 1 + each if isinstance(each, int) else each for each in inputs)
    return _without_repeats(
        _Loop(axes, loop.tensors + producer.tensors[1:], loop.steps | {place: _Step(formula, inputs)})
    )


def _without_repeats(loop: _Loop) -> _Loop:
    """A tensor that several steps read in the same way is loaded once."""
    accesses = [None, *map(loop.access, range(1, len(loop.tensors)))]
    firsts = [accesses.index(access) for access in accesses]
    kept = sorted(set(firsts))
    steps = {
        kept.index(place): _Step(formula, tuple(kept.index(firsts[x]) if isinstance(x, int) else x for x in inputs))
        for place, (formula, inputs) in loop.steps.items()
    }
    axes = [Axis(size, tuple(strides[place] for place in kept)) for size, strides in loop.axes]
    return _Loop(axes, [loop.tensors[place] for place in kept], steps)


def _formula(loop: _Loop) -> tuple[Formula, list[int]]:
    """It takes the loaded tensors as raw bits, and then the numbers, whose words come with it."""
    bits = dict(zip(loop.loaded(), NAMES, strict=False))
    takes, helpers, statements = ["r"] * len(bits), [], []
    words: list[int] = []

    def call(place: int) -> str:
        formula, inputs = loop.steps[place]
        arguments = ["i"]
        for each, kind in zip(inputs, formula.takes, strict=True):
            if isinstance(each, int):
                arguments.append(shader.decode(stored(each), loop.tensors[each].dtype, kind))
            else:
                arguments.append(NAMES[len(takes)])
                takes.append(kind)
                words.extend(each)
        helpers.append(formula.function(name=f"step{place}"))
        return f"step{place}({', '.join(arguments)})"

    def stored(place: int) -> str:
        if place not in bits:
            dtype, gives, value = loop.tensors[place].dtype, loop.steps[place].formula.gives, call(place)
            encoded = shader.encode(f"value{place}", dtype, gives)
            encoded = encoded if dtype.itemsize == 8 else f"Long(({encoded}).x & {256**dtype.itemsize - 1}u, 0u)"
            statements.append(f"let value{place} = {value}; let bits{place} = {encoded};")
            bits[place] = f"bits{place}"
        return bits[place]

    result = call(0)
    code = f"{''.join(statements)} return {result};"
    return Formula(code, "".join(takes), loop.steps[0].formula.gives, helpers="".join(helpers)), words


def _fits(loop: _Loop, most_bindings: int) -> bool:
    tensors = len(loop.loaded())
    numbers = sum(not isinstance(each, int) for step in loop.steps.values() for each in step.inputs)
    words = 4 + tensors + (len(loop.axes) + 2) * (2 + tensors) + 2 * numbers
    has_room = tensors <= min(_MOST_TENSORS, most_bindings - 1) and tensors + numbers <= len(NAMES)
    return has_room and words <= PARAMETER_WORDS and len(loop.steps) <= _MOST_STEPS


def _launch(runtime: Any, loop: _Loop, original: Launch) -> tuple[Launch, list[int]]:
    places = [0, *loop.loaded()]
    (formula, numbers), tensors = _formula(loop), [loop.tensors[place] for place in places]
    axes = layout.merge(Axis(size, tuple(strides[place] for place in places)) for size, strides in loop.axes)
    slots, offsets = [t.slot for t in tensors], [t.offset for t in tensors]
    dtypes = (*(t.dtype for t in tensors), *[None] * (len(numbers) // 2))
    writable = tuple(slot == slots[0] for slot in slots)
    form: Any = original.form
    if type(form) is pointwise.Form:
        form, count, words, groups = pointwise.along(form._replace(formula=formula, dtypes=dtypes), axes, offsets)
        return runtime.prepare(pointwise.generate, form, writable, [count, *offsets, *words, *numbers], groups), slots
    kept, folded = (
        layout.columns([Axis(size, s[1:]) for size, s in axes if bool(s[0]) == is_kept], len(slots) - 1)
        for is_kept in (True, False)
    )
    form = form._replace(formula=formula, dtypes=dtypes, kept_rank=len(kept[0]), folded_rank=len(folded[0]))
    words = [*struct.unpack_from("4I", original.parameters), *offsets[1:], *itertools.chain(*kept, *folded), *numbers]
    return runtime.prepare(reduction.generate, form, writable, words, original.across * original.down), slots


def fuse(record: LaunchRecord, kept: Collection[int]) -> list[tuple[Launch, list[int]]]:
    """The record's launches, without those whose result no longer needs storing. The slots in `kept` hold results."""
    launches = dict(enumerate(record.launches))
    loops = [_loop(*each) for each in record.launches]
    writers: dict[int, set[int]] = collections.defaultdict(set)  # the launches that write to each slot
    users: dict[int, set[int]] = collections.defaultdict(set)
    for number, (launch, slots) in launches.items():
        for slot, is_written in zip(slots, launch.writable, strict=False):
            users[slot].add(number)
            writers[slot] |= {number} if is_written else set()

    def producers(loop: _Loop, members: set[int]) -> list[int]:
        """The pointwise launches whose results only the members read."""
        slots = {loop.tensors[place].slot for place in loop.loaded()} & record.sizes.keys()
        found = [min(writers[slot]) for slot in slots if slot not in kept and len(writers[slot]) == 1]
        return [
            number
            for number in found
            if loops[number]
            and number not in members
            and type(launches[number][0].form) is pointwise.Form
            and users[launches[number][1][0]] - members == {number}
        ]

    def grown(loop: _Loop, last: int, number: int) -> _Loop | None:
        producer, (slot, *read) = loops[number], launches[number][1]
        if not producer or slot in read or any(number < other < last for each in read for other in writers[each]):
            return None  # An input changes before the merged launch would read it.
        larger = _merged(loop, slot, producer)
        if not larger or not _fits(larger, record.runtime.most_bindings):
            return None
        # A launch may read its own result's block only at the element that it writes.
        own = [place for place in larger.loaded() if larger.tensors[place].slot == larger.tensors[0].slot]
        return larger if all(larger.access(place) == larger.access(0) for place in own) else None

    for last in reversed(range(len(loops))):
        if last not in launches or not (loop := loops[last]):
            continue
        members, refused = {last}, set[int]()
        while candidates := set(producers(loop, members)) - refused:
            if larger := grown(loop, last, number := max(candidates)):
                loop = larger
                members.add(number)
            else:
                refused.add(number)
        if len(members) > 1:
            launches[last] = _launch(record.runtime, loop, launches[last][0])
            for number in members - {last}:
                del launches[number]
    return [*launches.values()]
