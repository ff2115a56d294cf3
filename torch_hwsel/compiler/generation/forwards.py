"""The forward passes of one call of `generate`. Each is transformers' own step, or ours over a cache of fixed size."""

import contextlib
import functools
import sys
import time
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from transformers import GenerationMixin
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ... import _torch_private as private
from .. import active_call, pipeline
from ..backends import BACKENDS
from ..history import EAGER
from ..reasons import Cause, Reason, Unsupported, absorb
from ..routing import dispatcher, signatures, timing
from ..routing.specialization import WARMING_UP
from ..state.modes import Modes, without_cudnn
from ..state.random_state import RandomState
from . import cache, python_state
from .decoder import Decoder, budget
from .variant import Variant

WORTH_CAPTURING = 16  # steps, those so far and those that the call may still take
_TENSORS = ("input_ids", "attention_mask", "position_ids")
_PREPARE = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
_WINDOWED_MASKS = ("create_sliding_window_causal_mask", "create_chunked_causal_mask")
_BUSY = Reason(Cause.THREADS, "another call of `generate` has the cache, or other threads forbid a capture")
_PAST_WINDOW = Reason(Cause.MEMORY, "our cache would keep too much that has left its sliding window")


def _demand_plain_model(model: Any, device: torch.device) -> None:
    """As far as its interface says."""
    if name := next(
        (n for n in _PREPARE if getattr(getattr(model, n), "__func__", None) is not getattr(GenerationMixin, n)), None
    ):
        raise Unsupported(Cause.OWN_LOOP, f"the model has its own `{name}`")
    if not getattr(model, "_can_compile_fullgraph", False):
        raise Unsupported(Cause.OWN_LOOP, "the model does not declare that it works with a cache of fixed size")
    if (attention := model.config._attn_implementation) not in ("sdpa", "eager"):
        raise Unsupported(Cause.OWN_LOOP, f"its attention is `{attention}`")
    for tensor in (*model.parameters(), *model.buffers()):
        if type(tensor) not in private.PLAIN_TYPES or tensor.device != device or getattr(tensor, "_fsdp_flattened", 0):
            raise Unsupported(Cause.OWN_LOOP, "its weights are quantized, sharded or on several devices")


class Forwards:
    """A context manager, for the passes after the prompt's. It leaves their cache as their own loop would."""

    def __init__(
        self, decoder: Decoder, model: Any, config: Any, arguments: dict[str, Any], cache_name: str, has_callbacks: bool
    ) -> None:
        """`has_callbacks` says that the script's code runs between the passes."""
        self._decoder, self._model, self._config, self.arguments = decoder, model, config, arguments
        self._cache_name, self._has_callbacks = cache_name, has_callbacks
        self._script_has_cache = getattr(arguments[cache_name], "_is_user_defined", False)
        self._last_position = (
            getattr(model.config.get_text_config(), "max_position_embeddings", None) or config.max_length
        )
        self._variant: Variant | None = None
        self._key: Hashable = None
        self._constants: dict[str, Any] = {}
        self._declined: Reason | None = None  # why the rest of this call is theirs
        self._state: cache.State | None = None  # while our cache has the latest keys
        self._graphs: list[Any] = []  # for compiled steps over that state
        self._words = self._length = self._loaded = 0  # The last two count slots: filled now, and when it was loaded.
        self._clock = 0.0, -1  # the time and the count of stalls, at the latest token
        self._has_memory = self._has_lent = self._is_ahead = self._is_small = False

    @property
    def _theirs(self) -> Any:
        return self.arguments[self._cache_name]

    @property
    def replays(self) -> bool:
        return bool(self._state and self._decoder.graphs)

    @property
    def has_compiled(self) -> bool:
        """Until then, a call waits for no compiler, not even Triton."""
        return bool(self._variant and self._variant.compiled)

    def _take(self, outputs: Any) -> torch.Tensor:
        self.arguments = self._model._update_model_kwargs_for_generation(
            outputs, self.arguments, is_encoder_decoder=False
        )
        self._words = outputs.logits.shape[-1]
        return outputs.logits[:, -1]

    def prompt(self, input_ids: torch.Tensor) -> torch.Tensor:
        """Each has its own length, which is worth no compile, and no plan of cuDNN's."""
        with without_cudnn():
            return self._take(active_call.eagerly(self._model._prefill, input_ids, self._config, self.arguments))

    def _inputs(self, input_ids: torch.Tensor) -> dict[str, Any]:
        count = 1 if self.arguments["use_cache"] else None
        return self._model.prepare_inputs_for_generation(input_ids, next_sequence_length=count, **self.arguments)

    def _their_step(self, inputs: dict[str, Any]) -> torch.Tensor:
        with without_cudnn():
            return self._take(active_call.eagerly(self._model, **inputs, return_dict=True))

    def __enter__(self) -> None:
        self._has_memory = self._decoder.in_use.acquire(blocking=False)

    def __exit__(self, *error: Any) -> None:
        try:
            self._hand_back()
            if self._has_lent and (self._script_has_cache or self._config.return_dict_in_generate):
                cache.detach(self._theirs)
            if self._has_lent and self._variant and self._decoder.device:
                if self._decoder.memory.nbytes > budget(self._variant):
                    self._decoder.release()
        finally:
            if self._has_memory:
                self._decoder.in_use.release()

    def _hand_back(self) -> None:
        if state := self._state:
            length = self._length - self._is_ahead
            cache.store(state, length, self._theirs)
            self._state, self._graphs, self._is_ahead = None, [], False
            if steps := length - self._loaded:
                self.arguments = self._model._update_model_kwargs_for_generation({}, self.arguments, False, steps)

    def _fingerprint(self) -> Hashable:
        modes = str(Modes.current()), private.precision_switches(), torch.is_inference_mode_enabled()
        return modes, python_state.fingerprint(self._model, self._constants, dict(ALL_ATTENTION_FUNCTIONS))

    def _can_go_on(self) -> bool:
        """Over the cache that is loaded."""
        state, variant = self._state, self._variant
        if not (state and variant) or self._length == state.mask.shape[1]:
            return False
        return (self._is_small and variant.is_compiled()) or self._can_replay(*state.mask.shape)

    def _can_replay(self, rows: int, capacity: int) -> bool:
        graphs, variant = self._decoder.graphs, self._variant
        return bool(graphs and variant and graphs.can_replay(variant.key(rows, capacity)))

    def run_ahead(self, input_ids: torch.Tensor) -> None:
        """Before it is known whether `next` will be called. Our step draws nothing, and only fills a slot."""
        is_needed = input_ids.shape[1] < self._config.max_length and self._length < self._last_position
        if self.replays and is_needed and not self._has_callbacks and self._can_go_on():
            self._is_ahead = self._our_step(input_ids)

    def next(self, input_ids: torch.Tensor) -> torch.Tensor:
        """The logits after the last of these tokens. They last until the next pass."""
        self._note_time(input_ids)
        if self._has_callbacks and self._variant and not self._declined and self._fingerprint() != self._key:
            self._hand_back()
            self._decline(Reason(Cause.OWN_LOOP, "a callback has changed the model"))
        has_run, self._is_ahead = self._is_ahead, False
        if not has_run and not (self._can_go_on() and self._our_step(input_ids)):
            self._hand_back()
            if (logits := self._start(input_ids)) is not None:
                return logits
        assert self._state
        return self._state.logits

    def _note_time(self, input_ids: torch.Tensor) -> None:
        (start, stalls), self._clock = self._clock, (time.perf_counter(), dispatcher.stalls())
        if self._variant and not self._declined and stalls == self._clock[1]:
            size = len(input_ids) * cache.capacity_for(input_ids.shape[1])
            self._variant.timed(timing.Step(self._clock[0] - start, size))

    def _decline(self, reason: Reason) -> None:
        self._declined = reason
        self._decoder.history.add({(EAGER, reason): 1})

    def _our_step(self, input_ids: torch.Tensor) -> bool:
        """Whether it has run."""
        state, variant, graphs = self._state, self._variant, self._decoder.graphs
        assert state and variant
        state.tokens.copy_(input_ids[:, -1:])
        args = self._model, state, self._cache_name, self._constants
        with self._absorbing():
            if self._is_small and variant.is_compiled():
                variant.run_compiled(self._graphs, *args)
            else:
                assert graphs
                variant.run_replayed(graphs, *args)
            self._length += 1
        return not self._declined

    @contextlib.contextmanager
    def _absorbing(self) -> Iterator[None]:
        """After a failure their steps follow, and raise any error that is the script's own."""
        try:
            yield
        except Exception as error:
            reason = absorb(error, "a step over our cache")
            self._hand_back()
            if self._variant and reason.cause is not Cause.MEMORY:
                self._variant.history.stay_eager(reason)
            self._decline(reason)

    def _find_variant(self, inputs: dict[str, Any]) -> Variant:
        model, tokens, mask = self._model, inputs["input_ids"], inputs.get("attention_mask")
        if tokens.device.type not in BACKENDS:
            raise Unsupported(*pipeline.no_compiler(tokens.device)[:2])
        if self._has_callbacks and self._script_has_cache:
            raise Unsupported(Cause.OWN_LOOP, "the script's callbacks could read its cache between tokens")
        self._constants = {name: value for name, value in inputs.items() if name not in (*_TENSORS, self._cache_name)}
        for name, value in self._constants.items():
            if not isinstance(value, bool | int | float | str | None):
                raise Unsupported(Cause.OWN_LOOP, f"each step takes `{name}`")
        cache.windows_of(self._theirs, tokens.device)
        positions, rows = inputs.get("position_ids"), len(tokens)
        has_plain_mask = mask is None or mask.shape == (rows, self._theirs.get_seq_length() + 1)
        if not has_plain_mask or (positions is not None and positions.shape not in ((rows, 1), (1, 1))):
            raise Unsupported(Cause.OWN_LOOP, "its mask or its positions have a shape of their own")
        self._key, (signature, _) = self._fingerprint(), signatures.classify(model, (tokens,), {})
        layouts = tuple(
            (t.dtype, t.shape[1], t.shape[3]) for each in self._theirs.layers for t in (each.keys, each.values)
        )
        key = self._key, layouts, rows == 1, tokens.dtype, positions is None or positions.dtype
        self._decoder.work_on(tokens.device)
        return self._decoder.variant(key, functools.partial(Variant, self._decoder.name, model, signature, rows == 1))

    def _why_wait(self, variant: Variant, input_ids: torch.Tensor) -> Reason | None:
        """Why this step is theirs, although a later one may be ours."""
        capacity = cache.capacity_for(self._theirs.get_seq_length() + 1)

        def past_window(layer: Any) -> int:
            return max(capacity - cache.capacity_for(layer.sliding_window), 0) if layer.is_sliding else 0

        if cache.bytes_of_slots(self._theirs, past_window) > budget(variant):
            return _PAST_WINDOW
        # The compiler's checks copy the cache, and a large one would be captured anew in each call.
        self._is_small = not variant.has_graphs or cache.bytes_of_slots(self._theirs, lambda _: capacity) <= budget(
            variant
        )
        if self._is_small and variant.is_compiled():
            return None
        if not variant.has_graphs:
            return variant.compiled.history.eager_because if variant.compiled else WARMING_UP
        if variant.calls + self._config.max_length - input_ids.shape[1] < WORTH_CAPTURING:
            return WARMING_UP
        return None if self._can_replay(len(input_ids), capacity) else _BUSY

    def _load(self, inputs: dict[str, Any]) -> cache.State:
        self._has_lent, self._length = True, self._theirs.get_seq_length()
        self._loaded = self._length
        self._state = cache.load(self._theirs, inputs, self._words, self._decoder.memory)
        return self._state

    def _start(self, input_ids: torch.Tensor) -> torch.Tensor | None:
        """While their cache has the latest keys. It gives the logits of their step, or None once ours has run.

        A variant's first step is theirs, and is watched. Another is made both ways, before any is ours alone.
        """
        inputs, waits_because, trial = self._inputs(input_ids), None, None
        if self._has_memory and not self._declined:
            with self._absorbing():
                variant = self._variant = self._variant or self._find_variant(inputs)
                if reason := variant.history.eager_because:
                    self._decline(reason)
                elif not variant.python:
                    _demand_plain_model(self._model, inputs["input_ids"].device)
                elif not (waits_because := self._why_wait(variant, input_ids)):
                    state = self._load(inputs)
                    if variant.is_checked:
                        return None if self._our_step(input_ids) else self._start(input_ids)
                    state.tokens.copy_(inputs["input_ids"])
                    active_call.eagerly(cache.step, self._model, state, self._cache_name, self._constants)
                    trial = state.logits
                    self._hand_back()
        elif not self._declined:
            self._decline(_BUSY)
        if self._declined or not self._variant:  # The model's own entry may still compile it.
            return self._take(self._model(**inputs, return_dict=True))
        self._variant.count(EAGER, waits_because or WARMING_UP)
        if not (self._variant.python or sys.getprofile()):
            return self._watched_step(self._variant, inputs)
        logits = self._their_step(inputs)
        if trial is not None:
            with self._absorbing():
                self._variant.compare(trial, logits)
        return logits

    def _watched_step(self, variant: Variant, inputs: dict[str, Any]) -> torch.Tensor:
        calls, devices = python_state.Calls(), [inputs["input_ids"].device]
        drawn = RandomState(devices).fingerprint()
        with calls.noting(self._model):
            logits = self._their_step(inputs)
        with self._absorbing():
            calls.demand_trusted()
            if RandomState(devices).fingerprint() != drawn:
                raise Unsupported(Cause.OWN_LOOP, "it draws random numbers, as dropout does in training mode")
            if self._fingerprint() != self._key:
                raise Unsupported(Cause.OWN_LOOP, "each step changes the model's attributes")
            if any(self._theirs.is_sliding) and not calls.has(*_WINDOWED_MASKS):
                raise Unsupported(Cause.OWN_LOOP, "its cache has a sliding window, and its mask has none")
        variant.python = calls
        return logits
