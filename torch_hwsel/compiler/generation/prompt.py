"""The pass over a prompt. A short one waits for the host, so it is padded to a bucket whose eager kernels are replayed.

The padding goes on the right, where no real token attends to it. Either way, transformers' cache gets the keys.
"""

import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from transformers.modeling_outputs import CausalLMOutput

from .. import active_call
from ..cudagraphs import in_place
from ..history import EAGER, REPLAYED
from ..reasons import Cause, Reason, Unsupported, absorb
from ..routing import timing
from ..routing.specialization import WARMING_UP
from ..state.modes import without_cudnn
from . import cache, python_state
from .decoder import Decoder, budget
from .inputs import Constant, demand_constants
from .memory import capacity_for, padded_length
from .variant import Bucket, Variant

MOST_TOKENS = 1024  # in all rows. More would keep a GPU busy, and their activations would stay in the graphs' pool.
_TENSORS = "input_ids", "attention_mask", "position_ids"
_NO_GAIN = Reason(Cause.LARGE_TENSORS, "a replay of a prompt this long saves too little")


class _Padded(NamedTuple):
    """All that a replay reads and writes, besides the model."""

    inputs: dict[str, torch.Tensor]  # each [rows, slots]
    last: torch.Tensor  # the index of the last real token
    constants: dict[str, Any]
    cache_name: str
    slots: list[cache.Slots]
    logits: torch.Tensor  # [rows, words]

    def run(self, model: Any) -> None:
        named = self.constants | {"logits_to_keep": self.last, self.cache_name: cache.for_a_prompt(self.slots)}
        self.logits.copy_(model(**self.inputs, **named, return_dict=True).logits[:, -1])


class Prompt:
    """The first pass of one call. `arguments` are those of transformers' loop."""

    def __init__(
        self, decoder: Decoder, model: Any, config: Any, input_ids: Any, arguments: dict[str, Any], cache_name: str
    ) -> None:
        self._decoder, self._model, self._config, self._input_ids = decoder, model, config, input_ids
        self._arguments, self._cache_name = arguments, cache_name
        self._size: tuple[int, int] | None = None  # its rows and its padded length, if it could be replayed
        self.python: python_state.Fingerprint | None = None  # from before it ran, if that was needed
        self.is_replayed = False

    def run(self, most_slots: int) -> Any:
        """The model's outputs. It is padded to no more than `most_slots`, so 0 keeps it out of the decoder's memory."""
        rows, slots = len(self._input_ids), padded_length(self._input_ids.shape[-1])
        if slots <= most_slots and rows * slots <= MOST_TOKENS and self._is_plain():
            self._size = rows, slots
        if not (self._size and (variant := self._find_variant(self._size))):
            return self._theirs()
        prompts, bucket = variant.prompts, variant.prompts.buckets[self._size]
        if not prompts.python:
            outputs = self._theirs() if sys.getprofile() else self._watched(variant)
        elif outputs := self._replayed(variant, bucket):
            return outputs
        elif bucket.is_due() and not (prompts.history.eager_because or active_call.other_threads_call()):
            outputs = self._tried(variant, bucket)
        else:
            outputs = self._theirs()
        prompts.count(EAGER, prompts.history.eager_because or bucket.eager_because or WARMING_UP)
        return outputs

    def note(self, variant: Variant, python: python_state.Fingerprint, theirs: cache.Theirs, words: int) -> None:
        """It counts towards a capture, now that the first step has found its variant and the form of its cache."""
        if not (self._size and theirs.has_only_slots()):
            return
        capacity = capacity_for(self._size[1])
        if self.python and self.python != python:
            variant.prompts.history.stay_eager(Reason(Cause.OWN_LOOP, "the model's attributes change after a prompt"))
        elif theirs.bytes_in_ours(lambda _: capacity) <= budget(variant):
            if not variant.prompts.layers:  # A variant's calls all have the same.
                variant.prompts.layers, variant.prompts.words = theirs.without_slots(), words
            variant.prompts.buckets[self._size].calls += 1

    def _theirs(self) -> Any:
        """Each has its own length, which is worth no compile, and no plan of cuDNN's."""
        with without_cudnn():
            return active_call.eagerly(self._model._prefill, self._input_ids, self._config, self._arguments)

    def _is_plain(self) -> bool:
        """Whether it is text alone, and starts a new cache. Attention that is not fused would keep all its scores."""
        config, own = self._model.config, self._arguments[self._cache_name]
        if config.is_encoder_decoder or getattr(own, "_is_user_defined", False) or self._config.prefill_chunk_size:
            return False
        inputs = {name for name, value in self._arguments.items() if not (value is own or isinstance(value, Constant))}
        return inputs <= {*_TENSORS} and config.get_text_config(decoder=True)._attn_implementation == "sdpa"

    def _find_variant(self, size: tuple[int, int]) -> Variant | None:
        """A fingerprint takes time, so there is none unless some variant has seen such prompts."""
        if not (variants := [each for each in self._decoder.variants() if each.is_worth_padding(size)]):
            return None
        now = self.python = python_state.of_model(self._model)
        return next((each for each in reversed(variants) if each.holds_for_prompts(now)), None)

    @contextlib.contextmanager
    def _absorbing(self, variant: Variant) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            variant.prompts.history.stay_eager(absorb(error, "a padded prompt"))

    def _pad(self, variant: Variant) -> tuple[_Padded, tuple[Any, ...]]:
        """With the key of its graph."""
        assert self._size
        (rows, slots), length, own = self._size, self._input_ids.shape[1], self._arguments[self._cache_name]
        given = self._model.prepare_inputs_for_generation(self._input_ids, is_first_iteration=True, **self._arguments)
        tensors = {name: t for name in _TENSORS if (t := given.pop(name, None)) is not None}
        is_plain = "input_ids" in tensors and all(t.shape in ((rows, length), (1, length)) for t in tensors.values())
        if not is_plain or given.pop(self._cache_name, None) is not own or given.get("logits_to_keep") != 1:
            raise Unsupported(Cause.OWN_LOOP, "its prompts have inputs of their own, or give every token's logits")
        demand_constants(given, "a prompt")
        self._decoder.work_on(self._model.device)
        memory, prompts = self._decoder.memory, variant.prompts
        room = memory.tensor("prompt", (len(_TENSORS), MOST_TOKENS), torch.long).zero_()  # It never has to grow.
        inputs = dict(zip(_TENSORS, room[:, : rows * slots].unflatten(1, (rows, slots)), strict=True))
        sources: dict[str, Any] = {"attention_mask": 1} | tensors
        for name, source in sources.items():
            inputs[name][:, :length] = source
        padded = _Padded(
            {name: inputs[name] for name in sources},
            memory.tensor("last", (1,), torch.long).fill_(length - 1),
            given,
            self._cache_name,
            cache.first_slots(prompts.layers, memory, rows, slots),
            memory.tensor("logits", (rows, prompts.words), torch.float32),
        )
        return padded, (prompts.python, self._size, *sources, *given.items())

    def _launcher(self, variant: Variant, padded: _Padded, key: Any) -> Callable[[], None]:
        """Its first call captures."""
        assert self._decoder.graphs
        run = functools.partial(active_call.eagerly, padded.run, self._model)
        return functools.partial(self._decoder.graphs.run, key, run, [padded.logits], variant.tolerance)

    def _replayed(self, variant: Variant, bucket: Bucket) -> Any:
        """None if it has no graph that has passed its trial."""
        padded = None
        if bucket.key and self._decoder.graphs and self._decoder.graphs.has(bucket.key):
            with self._absorbing(variant):
                found, key = self._pad(variant)
                if key == bucket.key and self._decoder.graphs.has(key):  # Padding may have moved the memory.
                    self._launcher(variant, found, key)()
                    padded = found
        if not padded:
            return None
        cache.fill(self._arguments[self._cache_name], padded.slots, self._input_ids.shape[1])
        variant.prompts.count(REPLAYED, None)
        self.is_replayed = True
        return CausalLMOutput(logits=padded.logits[:, None])

    def _watched(self, variant: Variant) -> Any:
        assert self.python
        with (calls := python_state.Calls()).noting(self._model, self.python, {}):
            outputs = self._theirs()
        with self._absorbing(variant):
            calls.demand_replayable(self._model, "each prompt")
            variant.prompts.python = calls
        return outputs

    def _tried(self, variant: Variant, bucket: Bucket) -> Any:
        """It runs both ways, and their outputs stand.

        A replay does at least the GPU's work of any prompt in its bucket. So if it is the faster, theirs waits for the
        host, and would take as long for the others.
        """
        trial, device, own = None, self._model.device, self._arguments[self._cache_name]
        bucket.start_trial()
        with self._absorbing(variant):
            trial = *self._pad(variant), copy.deepcopy(own)
        start, outputs = timing.now(device), self._theirs()
        seconds = timing.now(device) - start
        if trial:
            with self._absorbing(variant):
                padded, key, empty = trial
                launch = self._launcher(variant, padded, key)
                with without_cudnn():
                    launch()
                start = timing.now(device)
                launch()
                is_faster = timing.now(device) - start <= timing.CLOSE * seconds
                if not (off := self._difference(padded, empty, outputs)) <= variant.tolerance:
                    detail = f"with padding, a prompt's logits or keys are off by {off:.2g} times their size"
                    bucket.eager_because = Reason(Cause.OWN_LOOP, detail)
                elif is_faster or torch.are_deterministic_algorithms_enabled():
                    bucket.key = key
                else:
                    bucket.eager_because = _NO_GAIN
        return outputs

    def _difference(self, padded: _Padded, empty: Any, outputs: Any) -> float:
        """Of all that a replay would leave from what their pass has left."""
        if python_state.of_model(self._model) != self.python:
            raise Unsupported(Cause.OWN_LOOP, "padding a prompt changes the model's attributes")
        cache.fill(empty, padded.slots[: len(empty.layers)], self._input_ids.shape[1])
        (ours, our_form), (theirs, form) = map(cache.contents, (empty, self._arguments[self._cache_name]))
        if our_form != form:
            raise Unsupported(Cause.OWN_LOOP, "a prompt does more to the cache than to add its keys")
        return in_place.largest_difference((), [padded.logits, *ours], [outputs.logits[:, -1], *theirs])
