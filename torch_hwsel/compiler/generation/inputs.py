"""Which models a step of ours can serve, and what transformers would pass to the model in that step."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from transformers import GenerationMixin
from transformers.utils import ModelOutput

from ... import _torch_private as private
from ..reasons import Cause, Unsupported
from . import python_state
from .cache import Theirs
from .memory import capacity_for

Constant = bool | int | float | str | None
_PREPARE, _UPDATE = "prepare_inputs_for_generation", "_update_model_kwargs_for_generation"


def _has_its_own(model: Any, method: str) -> bool:
    return getattr(getattr(model, method), "__func__", None) is not getattr(GenerationMixin, method)


def demand_plain_model(model: Any, device: torch.device) -> None:
    """As far as its interface says. We may prepare a step twice, or one that never runs."""
    if _has_its_own(model, _UPDATE):
        raise Unsupported(Cause.OWN_LOOP, f"the model has its own `{_UPDATE}`")
    if not python_state.is_trusted(getattr(getattr(model, _PREPARE), "__module__", "")):
        raise Unsupported(Cause.OWN_LOOP, f"the script has its own `{_PREPARE}`")
    if not getattr(model, "_can_compile_fullgraph", False):
        raise Unsupported(Cause.OWN_LOOP, "the model does not declare that it works with a cache of fixed size")
    if (attention := model.config.get_text_config(decoder=True)._attn_implementation) not in ("sdpa", "eager"):
        raise Unsupported(Cause.OWN_LOOP, f"its attention is `{attention}`")
    for tensor in (*model.parameters(), *model.buffers()):
        if type(tensor) not in private.PLAIN_TYPES or tensor.device != device or getattr(tensor, "_fsdp_flattened", 0):
            raise Unsupported(Cause.OWN_LOOP, "its weights are quantized, sharded or on several devices")


class Form(NamedTuple):
    """All of a step's arguments that is no tensor."""

    prefix: str  # of the names of the tokens, the mask and the positions
    cache_name: str
    source_type: type | None  # what holds an encoder's output
    constants: dict[str, Any]


class Inputs(NamedTuple):
    form: Form
    tokens: torch.Tensor  # [rows, 1]
    mask: torch.Tensor | None  # [rows, length + 1]
    positions: torch.Tensor | None  # [..., rows, 1]
    others: dict[str, torch.Tensor]  # by the names of their arguments
    source: torch.Tensor | None  # an encoder's output, [rows, length, width]
    source_mask: torch.Tensor | None  # if the encoder reads tokens. Only those can be padded.

    @property
    def source_slots(self) -> int:
        """At least one is padding, so that the first comparison has some."""
        length = 0 if self.source is None else self.source.shape[1]
        return length if self.source_mask is None else capacity_for(length + 1)

    def _tensors(self) -> dict[str, torch.Tensor]:
        return {"": self.tokens, **self.others} | ({} if self.positions is None else {"positions": self.positions})

    def layout(self) -> Hashable:
        """What a compiled step has built in."""
        form, source = self.form, self.source is None or (self.source.dtype, self.source_mask is None)
        tensors = [(name, t.dtype, t.dim()) for name, t in self._tensors().items()]
        return *form[:3], *form.constants.items(), *tensors, source, len(self.tokens) == 1

    def sizes(self) -> Hashable:
        """What a graph has built in besides, apart from its slots."""
        return self.source_slots, *(t.shape for t in self._tensors().values())


def can_be_foreseen(model: Any, inputs: Inputs) -> bool:
    """Whether each step's inputs are those of the last, one position on. Otherwise the model prepares them."""
    return not (inputs.others or _has_its_own(model, _PREPARE))


def _source(model: Any, given: dict[str, Any]) -> tuple[type | None, torch.Tensor | None, torch.Tensor | None]:
    if not model.config.is_encoder_decoder:
        return None, None, None
    output = given.pop("encoder_outputs", None)
    if not (isinstance(output, ModelOutput) and [*output] == ["last_hidden_state"] and output[0].dim() == 3):
        raise Unsupported(Cause.OWN_LOOP, "its encoder gives more than its last hidden states")
    mask = given.get("attention_mask")
    if model.main_input_name != "input_ids" or mask is None or mask.shape != output[0].shape[:2]:
        return type(output), output[0], None
    return type(output), output[0], given.pop("attention_mask")


def demand_constants(arguments: dict[str, Any], subject: str) -> None:
    for name, value in arguments.items():
        if not isinstance(value, Constant):
            raise Unsupported(Cause.OWN_LOOP, f"{subject} takes `{name}`")


def parse(model: Any, given: dict[str, Any], cache_name: str, theirs: Theirs) -> Inputs:
    """It raises if no step of ours can take these."""
    given, prefix = dict(given), "decoder_" if model.config.is_encoder_decoder else ""
    if given.pop(cache_name, None) is not theirs.cache:
        raise Unsupported(Cause.OWN_LOOP, "the model starts a new cache")
    tokens, mask, positions = (given.pop(prefix + n, None) for n in ("input_ids", "attention_mask", "position_ids"))
    if tokens is None or tokens.shape[1:] != (1,):
        raise Unsupported(Cause.OWN_LOOP, "a step takes something other than one token a row")
    rows = len(tokens)
    has_plain_mask = mask is None or getattr(mask, "shape", None) == (rows, theirs.length + 1)
    if not has_plain_mask or (positions is not None and positions.shape[-2:] not in ((rows, 1), (1, 1))):
        raise Unsupported(Cause.OWN_LOOP, "its mask or its positions have a shape of their own")
    source_type, source, source_mask = _source(model, given)
    others = {name: t for name, t in given.items() if type(t) is torch.Tensor and t.device == tokens.device}
    constants = {name: value for name, value in given.items() if name not in others}
    demand_constants(constants, "each step")
    form = Form(prefix, cache_name, source_type, constants)
    return Inputs(form, tokens, mask, positions, others, source, source_mask)
