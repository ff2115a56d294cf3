"""The forward passes of one call of `generate`. Each is transformers' own step, or ours over a cache of fixed size."""

import contextlib
import functools
import sys
import time
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from .. import active_call, pipeline
from ..backends import BACKENDS
from ..history import EAGER
from ..reasons import Cause, Reason, Unsupported, absorb
from ..routing import dispatcher, signatures, timing
from ..routing.specialization import WARMING_UP
from ..state.modes import without_cudnn
from . import cache, python_state, step
from .decoder import Decoder, budget
from .inputs import Inputs, can_be_foreseen, demand_plain_model, parse
from .memory import capacity_for
from .prompt import Prompt
from .variant import Variant

WORTH_CAPTURING = 16  # steps, those so far and those that the call may still take
_WINDOWED_MASKS = ("create_sliding_window_causal_mask", "create_chunked_causal_mask")
_BUSY = Reason(Cause.THREADS, "another call of `generate` has the cache, or other threads forbid a capture")
_TOO_LARGE = Reason(
    Cause.MEMORY, "our cache would keep too much: keys that have left their window, or recurrent states"
)
_SHORT = Reason(Cause.NO_GAIN, "its cache is too large to keep, and the call too short to pay for a capture")


class Forwards:
    """A context manager. It leaves their cache as their own loop would."""

    def __init__(
        self, decoder: Decoder, model: Any, config: Any, arguments: dict[str, Any], cache_name: str, has_callbacks: bool
    ) -> None:
        """`has_callbacks` says that the script's code runs between the passes."""
        self._decoder, self._model, self._config, self.arguments = decoder, model, config, arguments
        self._cache_name, self._has_callbacks = cache_name, has_callbacks
        self._script_has_cache = getattr(arguments[cache_name], "_is_user_defined", False)
        text = model.config.get_text_config(decoder=True)
        self._last_position = getattr(text, "max_position_embeddings", None) or config.max_length
        self._variant: Variant | None = None
        self._python: python_state.Fingerprint | None = None
        self._prompt: Prompt
        self._theirs: cache.Theirs  # from the first step on
        self._layout: Hashable = None  # of the first step's inputs
        self._sizes: Hashable = None  # of those that our cache was loaded with
        self._declined: Reason | None = None  # why the rest of this call is theirs
        self._state: step.State | None = None  # while our cache has the latest keys
        self._graphs: list[Any] = []  # for compiled steps over that state
        self._length = self._their_length = 0  # the slots that are filled in our cache, and in theirs
        self._words = self._steps = 0
        self._clock = 0.0, -1  # the time and the count of stalls, at the latest token
        self._has_memory = self._has_lent = self._is_ahead = self._is_small = self._foresees = False

    @property
    def replays(self) -> bool:
        return bool(self._state and self._decoder.graphs)

    @property
    def has_compiled(self) -> bool:
        """Until then, a call waits for no compiler, not even Triton."""
        return bool(self._variant and self._variant.compiled)

    def _advance_arguments(self, outputs: Any, **options: int) -> None:
        options["is_encoder_decoder"] = self._model.config.is_encoder_decoder
        self.arguments = self._model._update_model_kwargs_for_generation(outputs, self.arguments, **options)

    def _take(self, outputs: Any) -> torch.Tensor:
        self._advance_arguments(outputs)
        self._words = outputs.logits.shape[-1]
        return outputs.logits[:, -1]

    def prompt(self, input_ids: torch.Tensor) -> torch.Tensor:
        self._prompt = Prompt(self._decoder, self._model, self._config, input_ids, self.arguments, self._cache_name)
        return self._take(self._prompt.run(self._last_position if self._has_memory else 0))

    def _prepare(self, input_ids: torch.Tensor) -> dict[str, Any]:
        count = 1 if self.arguments["use_cache"] else None
        return self._model.prepare_inputs_for_generation(input_ids, next_sequence_length=count, **self.arguments)

    def _parse(self, given: dict[str, Any]) -> Inputs | None:
        """None if the rest of this call is theirs."""
        try:
            if self._layout is None:
                self._theirs = cache.Theirs(self.arguments[self._cache_name], self._model.device)
            inputs = parse(self._model, given, self._cache_name, self._theirs)
            if self._layout is None:
                self._layout = inputs.layout()
            elif self._layout != inputs.layout():
                raise Unsupported(Cause.OWN_LOOP, "its arguments change from step to step")
        except Unsupported as error:
            self._decline(absorb(error))
            return None
        return inputs

    def _their_step(self, given: dict[str, Any]) -> Any:
        with without_cudnn():
            return active_call.eagerly(self._model, **given, return_dict=True)

    def __enter__(self) -> None:
        self._has_memory = self._decoder.in_use.acquire(blocking=False)

    def __exit__(self, *error: Any) -> None:
        try:
            self._hand_back()
            if self._has_lent and (self._script_has_cache or self._config.return_dict_in_generate):
                self._theirs.detach()
            if self._variant:
                self._variant.latest_call = self._steps
            if self._has_lent and self._variant and self._decoder.device:
                if self._decoder.memory.nbytes > budget(self._variant):
                    self._decoder.release()
        finally:
            if self._has_memory:
                self._decoder.in_use.release()

    def _catch_up(self) -> None:
        """Their cache and the arguments become what their loop would have by now."""
        length = self._length - self._is_ahead
        if self._state and (steps := length - self._their_length):
            self._theirs.catch_up(self._state.cache, length)
            self._their_length = length
            self._advance_arguments({}, num_new_tokens=steps)

    def _hand_back(self) -> None:
        self._catch_up()
        self._state, self._graphs, self._is_ahead = None, [], False

    def _can_go_on(self) -> bool:
        """Over the cache that is loaded."""
        state, variant = self._state, self._variant
        if not (state and variant) or self._length == state.mask.shape[1]:
            return False
        return (self._is_small and variant.is_compiled()) or self._can_replay(state.mask.shape[1])

    def _can_replay(self, capacity: int) -> bool:
        graphs, variant = self._decoder.graphs, self._variant
        return bool(graphs and variant and graphs.can_replay(variant.key(self._sizes, capacity)))

    def run_ahead(self, input_ids: torch.Tensor) -> None:
        """Before it is known whether `next` will be called. Our step draws nothing, and leaves their cache alone."""
        is_needed = input_ids.shape[1] < self._config.max_length and self._length < self._last_position
        if self.replays and is_needed and not self._has_callbacks and self._can_go_on():
            self._is_ahead = self._our_step(input_ids)

    def next(self, input_ids: torch.Tensor) -> torch.Tensor:
        """The logits after the last of these tokens. They last until the next pass."""
        self._note_time(input_ids)
        self._steps += 1
        if self._has_callbacks and self._variant and not self._declined:
            if python_state.of_model(self._model) != self._python:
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
            size = len(input_ids) * capacity_for(input_ids.shape[1])
            self._variant.timed(timing.Step(self._clock[0] - start, size))

    def _decline(self, reason: Reason) -> None:
        self._hand_back()
        self._declined = reason
        self._decoder.history.add({(EAGER, reason): 1})

    def _feed(self, state: step.State, variant: Variant, input_ids: torch.Tensor) -> bool:
        """Whether the state has been given the next step's inputs."""
        if self._foresees:
            state.tokens.copy_(input_ids[:, -1:])
            return True
        self._catch_up()
        if inputs := self._parse(self._prepare(input_ids)):
            if (inputs := variant.needed(inputs)).sizes() != self._sizes:
                raise Unsupported(Cause.OWN_LOOP, "one of its arguments grows from step to step")
            state.fill(inputs, self._length)
        return bool(inputs)

    def _our_step(self, input_ids: torch.Tensor) -> bool:
        """Whether it has run."""
        state, variant, graphs = self._state, self._variant, self._decoder.graphs
        assert state and variant
        with self._absorbing():
            if not self._feed(state, variant, input_ids):
                return False
            if self._is_small and variant.is_compiled():
                variant.run_compiled(self._graphs, self._model, state)
            else:
                assert graphs
                variant.run_replayed(graphs, self._model, state, self._sizes, self._theirs)
            self._length += 1
        return not self._declined

    @contextlib.contextmanager
    def _absorbing(self) -> Iterator[None]:
        """After a failure their steps follow, and raise any error that is the script's own."""
        try:
            yield
        except Exception as error:
            reason = absorb(error, "a step over our cache")
            if self._variant and reason.cause is not Cause.MEMORY:
                self._variant.history.stay_eager(reason)
            self._decline(reason)

    def _find_variant(self, inputs: Inputs) -> Variant:
        model, tokens = self._model, inputs.tokens
        if tokens.device.type not in BACKENDS:
            raise Unsupported(*pipeline.no_compiler(tokens.device)[:2])
        if self._has_callbacks and self._script_has_cache:
            raise Unsupported(Cause.OWN_LOOP, "the script's callbacks could read its cache between tokens")
        if inputs.source_mask is not None and not inputs.source_mask.any(1).all():
            raise Unsupported(Cause.OWN_LOOP, "a row of its encoder's input is all padding")
        known = self._prompt.python if self._prompt.is_replayed and not self._has_callbacks else None
        python = self._python = known or python_state.of_model(model)
        signature, _ = signatures.classify(model, (tokens,), {})
        # A recurrent state cannot be cut back to an earlier length, so theirs must catch up at each step.
        self._foresees = can_be_foreseen(model, inputs) and not self._theirs.states()
        self._decoder.work_on(tokens.device)
        create = functools.partial(Variant, self._decoder.name, model, signature, len(tokens) == 1, python.values)
        variant = self._decoder.variant((self._layout, self._theirs.layout()), python, create)
        self._prompt.note(variant, python, self._theirs, self._words)
        return variant

    def _why_wait(self, variant: Variant, inputs: Inputs, most_steps: int) -> Reason | None:
        """Why this step is theirs, although a later one may be ours."""
        capacity, self._sizes = capacity_for(self._theirs.length + 1), inputs.sizes()

        def past_window(layer: Any) -> int:
            return max(capacity - capacity_for(layer.sliding_window), 0) if layer.is_sliding else 0

        if self._theirs.bytes_in_ours(past_window) > budget(variant):
            return _TOO_LARGE
        # The compiler's checks copy the cache, and a large one would be captured anew in each call.
        nbytes = self._theirs.bytes_in_ours(lambda _: capacity, inputs.source_slots)
        self._is_small = not variant.has_graphs or nbytes <= budget(variant)
        if self._is_small and variant.is_compiled():
            return None
        if not variant.has_graphs:
            return variant.compiled.history.eager_because if variant.compiled else WARMING_UP
        if variant.calls + most_steps < WORTH_CAPTURING:
            return WARMING_UP
        if not self._is_small and min(most_steps, max(variant.latest_call, self._steps)) < WORTH_CAPTURING:
            return _SHORT
        return None if self._can_replay(capacity) else _BUSY

    def _load(self, inputs: Inputs) -> step.State:
        self._has_lent, self._length, self._their_length = True, self._theirs.length, self._theirs.length
        self._state = step.load(self._theirs, inputs, self._words, self._decoder.memory)
        return self._state

    def _start(self, input_ids: torch.Tensor) -> torch.Tensor | None:
        """While their cache has the latest keys. It gives the logits of their step, or None once ours has run.

        A variant's first step is theirs, and is watched. Another is made both ways, before any is ours alone.
        """
        given, waits_because, trial = self._prepare(input_ids), None, None
        if not (self._has_memory or self._declined):
            self._decline(_BUSY)
        with self._absorbing():
            if not self._declined and (inputs := self._parse(given)):
                variant = self._variant = self._variant or self._find_variant(inputs)
                most_steps = self._config.max_length - input_ids.shape[1]
                if reason := variant.history.eager_because:
                    self._decline(reason)
                elif not variant.python:
                    demand_plain_model(self._model, inputs.tokens.device)
                elif not (waits_because := self._why_wait(variant, inputs := variant.needed(inputs), most_steps)):
                    state = self._load(inputs)
                    if variant.is_checked:
                        return None if self._our_step(input_ids) else self._start(input_ids)
                    active_call.eagerly(step.run, self._model, state)
                    trial = state.logits
                    self._hand_back()
        if self._declined or not self._variant:  # The model's own entry may still compile it.
            return self._take(self._model(**given, return_dict=True))
        self._variant.count(EAGER, waits_because or WARMING_UP)
        if not (self._variant.python or sys.getprofile()):
            return self._take(self._watched_step(self._variant, given))
        logits = self._take(self._their_step(given))
        if trial is not None:
            with self._absorbing():
                self._variant.compare(trial, logits)
        return logits

    def _watched_step(self, variant: Variant, given: dict[str, Any]) -> Any:
        assert self._python
        calls, held = python_state.Calls(), self._theirs.identities()
        with calls.noting(self._model, self._python, given):
            outputs = self._their_step(given)
        with self._absorbing():
            calls.demand_replayable(self._model, "each token")
            if self._theirs.identities() != held:
                raise Unsupported(Cause.OWN_LOOP, "each token changes the attributes of its cache")
            if any(layer.is_sliding for layer in self._theirs.attention) and not calls.has(*_WINDOWED_MASKS):
                raise Unsupported(Cause.OWN_LOOP, "its cache has a sliding window, and its mask has none")
        variant.python = calls
        return outputs
