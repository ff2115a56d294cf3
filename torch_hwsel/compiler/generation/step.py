"""One step of a model over our cache. It reads and writes only tensors that stay put, so a graph can replay it."""

from typing import Any, NamedTuple

import torch

from ... import _torch_private as private
from . import cache
from .inputs import Form, Inputs
from .memory import Memory, capacity_for


class State(NamedTuple):
    """All that a step reads and writes, besides the model. `Inputs` has the same names."""

    form: Form
    tokens: torch.Tensor
    mask: torch.Tensor  # [rows, slots]
    positions: torch.Tensor | None
    others: dict[str, torch.Tensor]
    source: torch.Tensor | None
    source_mask: torch.Tensor | None
    cache: cache.Ours
    length: torch.Tensor  # how many slots are filled
    logits: torch.Tensor  # [rows, words]

    def advanced(self) -> list[torch.Tensor]:
        """What a step changes, apart from the cache."""
        return [each for each in (self.logits, self.length, self.positions) if each is not None]

    def fill(self, inputs: Inputs, length: int) -> None:
        self.tokens.copy_(inputs.tokens)
        self.mask[:, :length] = 1 if inputs.mask is None else inputs.mask[:, :length]
        for name, tensor in self.others.items():
            tensor.copy_(inputs.others[name])
        if self.positions is not None and inputs.positions is not None:
            self.positions.copy_(inputs.positions)

    def mark_for_the_compiler(self) -> None:
        """One trace serves any rows and slots, and its inputs are read where they are."""
        own, source = ([t for each in part for t in each[:2]] for part in (self.cache.slots(), self.cache.source))
        by_row = self.tokens, self.mask, self.logits, self.source, self.source_mask, *self.others.values()
        rows = [(self.positions, -2), *((t, 0) for t in (*by_row, *own, *source, *self.cache.states()))]
        axes = [(t, axis) for t, axis in rows if t is not None and t.dim() and t.shape[axis] == len(self.tokens) > 1]
        axes += [(self.mask, 1), *((t, 2) for t in own)]
        if self.source is not None and self.source_mask is not None:
            axes += [(self.source, 1), (self.source_mask, 1), *((t, 2) for t in source)]
        for tensor, axis in axes:
            private.mark_as_varying(tensor, axis % tensor.dim())
        for each in (*source, self.source, self.tokens, self.source_mask, *self.others.values()):
            if each is not None:
                private.mark_as_fixed(each)


def run(model: Any, state: State) -> None:
    form, inputs = state.form, {"input_ids": state.tokens, "attention_mask": state.mask}
    # These tell the compiler that all layers have the same sizes, so that it compiles them once.
    assert all(t.shape[::2] == state.mask.shape for each in state.cache.slots() for t in each[:2])
    state.mask.index_fill_(1, state.length.view(1), 1)
    if state.positions is not None:
        inputs["position_ids"] = state.positions
    named: dict[str, Any] = {form.prefix + name: tensor for name, tensor in inputs.items()}
    if form.source_type and state.source is not None:
        assert all(t.shape[::2] == state.source.shape[:2] for each in state.cache.source for t in each[:2])
        named["encoder_outputs"] = form.source_type(last_hidden_state=state.source)
    if state.source_mask is not None:
        named["attention_mask"] = state.source_mask
    named[form.cache_name] = state.cache.for_one_step(state.length)
    state.logits.copy_(model(**named, **state.others, **form.constants, return_dict=True).logits[:, -1])
    for counter in state.advanced()[1:]:
        counter.add_(1)


def load(theirs: cache.Theirs, inputs: Inputs, words: int, memory: Memory) -> State:
    rows, length = len(inputs.tokens), theirs.length

    def like(name: str, tensor: torch.Tensor) -> torch.Tensor:
        return memory.tensor(name, tensor.shape, tensor.dtype)

    def padded(name: str, tensor: torch.Tensor) -> torch.Tensor:
        ours = memory.tensor(name, (rows, inputs.source_slots, *tensor.shape[2:]), tensor.dtype).zero_()
        ours[:, : tensor.shape[1]] = tensor
        return ours

    state = State(
        inputs.form,
        like("tokens", inputs.tokens),
        memory.tensor("mask", (rows, capacity_for(length + 1)), torch.long).zero_(),
        None if inputs.positions is None else like("positions", inputs.positions),
        {name: like(f"argument {name}", tensor) for name, tensor in inputs.others.items()},
        None if inputs.source is None else padded("source", inputs.source),
        None if inputs.source_mask is None else padded("source mask", inputs.source_mask),
        theirs.lend(memory, inputs.source_slots),
        memory.tensor("length", (), torch.long).fill_(length),
        memory.tensor("logits", (rows, words), torch.float32),
    )
    state.fill(inputs, length)
    return state
