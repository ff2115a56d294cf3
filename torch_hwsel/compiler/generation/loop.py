"""Greedy search and sampling. The script's processors, criteria and streamer get the calls that transformers makes."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers.generation.utils import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from ... import _torch_private as private
from .. import active_call
from ..history import EAGER
from ..reasons import Cause, Reason
from ..skipping import weights
from ..state import other_threads
from ..state.fallback import fallback_reason
from . import cache, python_state
from .choice import Choice
from .decoder import Decoder
from .forwards import Forwards

# All that we know transformers' loop to take, and to read of the generation config.
_PARAMETERS = {*"self input_ids logits_processor stopping_criteria generation_config synced_gpus streamer".split()}
_OPTIONS = {"do_sample", "return_dict_in_generate", "output_scores", "output_logits", "compile_config", "max_length"}
_NOT_SERVED = ("output_attentions", "output_hidden_states", "is_assistant")
_CACHE_NAMES = {field.name for field in dataclasses.fields(GenerateDecoderOnlyOutput)}


@functools.cache
def _is_known(theirs: Callable[..., Any]) -> bool:
    """Whether this version's loop has the parts that we call, and no option that ours would ignore."""
    names = {*inspect.unwrap(theirs).__code__.co_names}
    options = names & vars(transformers.GenerationConfig()).keys()
    parameters = inspect.signature(theirs).parameters.keys() - {"model_kwargs"}
    return "_prefill" in names and options <= {*_OPTIONS, *_NOT_SERVED} and parameters == _PARAMETERS


def _cache_name(arguments: dict[str, Any]) -> str | None:
    return next((name for name in _CACHE_NAMES if cache.is_default(arguments.get(name))), None)


def _why_not(theirs: Callable[..., Any], arguments: dict[str, Any]) -> Reason | None:
    if not _is_known(theirs):
        return Reason(Cause.OWN_LOOP, f"we do not know the loop of transformers {transformers.__version__}")
    if private.has_global_module_hooks():
        return Reason(Cause.TRANSFORM, "a hook is registered on all modules")
    given = vars(arguments["generation_config"]) | arguments
    if option := next((name for name in (*_NOT_SERVED, "synced_gpus") if given.get(name)), None):
        return Reason(Cause.OWN_LOOP, f"the call has `{option}`")
    if not (arguments.get("use_cache") and _cache_name(arguments)):
        return Reason(Cause.OWN_LOOP, "the call has no cache, or not the default one")
    return fallback_reason()


def generate(theirs: Callable[..., Any], decoder: Decoder, model: Any, /, *args: Any, **arguments: Any) -> Any:
    if reason := _why_not(theirs, arguments):
        decoder.history.add({(EAGER, reason): 1})
        return theirs(model, *args, **arguments)
    weights.disarm()
    try:
        with active_call.noting_thread():
            other_threads.wait_for_captures()
            return _decode(decoder, model, *args, **arguments)
    finally:
        weights.arm()


class _Reader:
    """It waits for its copy to the host, and not for the work that is launched after `start`."""

    def __init__(self, device: torch.device) -> None:
        self._marker = (torch.cuda.Event(), torch.cuda.current_stream(device)) if device.type == "cuda" else None

    def start(self, values: torch.Tensor) -> None:
        self._copy = values.to("cpu", non_blocking=bool(self._marker))
        if self._marker:
            self._marker[0].record(self._marker[1])

    def finish(self) -> torch.Tensor:
        if self._marker:
            self._marker[0].synchronize()
        return self._copy.clone()  # A streamer may keep it, and pinned memory is scarce.


def _decode(
    decoder: Decoder,
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **arguments: Any,
) -> Any:
    config, cache_name = generation_config, _cache_name(arguments)
    assert cache_name
    returns_more = config.return_dict_in_generate
    all_scores: Any = () if returns_more and config.output_scores else None
    all_logits: Any = () if returns_more and config.output_logits else None
    pads = any(hasattr(criterion, "eos_token_id") for criterion in stopping_criteria)
    pad = config._pad_token_tensor.to(input_ids.device) if pads else None
    has_ended = input_ids.new_zeros(len(input_ids), dtype=torch.bool)
    has_callbacks = not all(map(python_state.is_plain_callback, (*logits_processor, *stopping_criteria)))
    choose = Choice(decoder, logits_processor, config.do_sample, has_callbacks)
    forwards, reader = Forwards(decoder, model, config, arguments, cache_name, has_callbacks), _Reader(input_ids.device)
    with forwards, contextlib.ExitStack() as stack:
        logits = forwards.prompt(input_ids)
        # Some versions choose other kernels for experts here.
        stack.enter_context(getattr(model, "_optimize_model_for_decode", contextlib.nullcontext)())
        while True:
            logits = logits.to(input_ids.device, torch.float32, copy=True)
            scores, tokens = choose(input_ids, logits, forwards.replays, forwards.has_compiled)
            all_scores = all_scores if all_scores is None else (*all_scores, scores())
            all_logits = all_logits if all_logits is None else (*all_logits, logits)
            if pad is not None:
                tokens = torch.where(has_ended, pad, tokens)
            input_ids = torch.cat([input_ids, tokens[:, None]], -1)
            has_ended = has_ended | stopping_criteria(input_ids, all_scores)
            reader.start(torch.stack([tokens, has_ended]))
            forwards.run_ahead(input_ids)  # The device works on the next token while the host waits for this one.
            tokens, ended = reader.finish()
            if streamer is not None:
                streamer.put(tokens)
            if ended.all():
                break
            logits = forwards.next(input_ids)
    if streamer is not None:
        streamer.end()
    if not returns_more:
        return input_ids
    output = GenerateEncoderDecoderOutput if model.config.is_encoder_decoder else GenerateDecoderOnlyOutput
    return output(input_ids, all_scores, all_logits, **{cache_name: forwards.arguments[cache_name]})
