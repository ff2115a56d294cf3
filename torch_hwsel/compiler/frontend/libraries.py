"""What the compiler knows of transformers and its companions. Each is met by its name, so none is ever imported."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import wrapt

from ... import _torch_private as private
from ...ops import expert_linear
from ..reasons import log

_EXPERTS = [f"transformers.integrations.moe.{kind}_experts_forward" for kind in ("grouped_mm", "batched_mm", "auto")]
_LINEAR = expert_linear.ExpertLinear.overload
_TEXT_CONFIG = "transformers.configuration_utils.PreTrainedConfig.get_text_config"
_ADDS_INPUT_HOOKS = "transformers.modeling_utils:PreTrainedModel.enable_input_require_grads"


def patch(target: str, make: Callable[[Any], Any]) -> None:
    """Now, or once the script imports that module. A version that lacks the target is left as it is."""

    def replace(module: Any) -> None:
        try:
            private.replace(target, make)
        except private.PatchError:
            log.info("%s is left as it is", target, exc_info=True)

    wrapt.register_post_import_hook(replace, target.partition(":")[0])


def _input_hooks(model: Any) -> list[Any]:
    return vars(model).get("_require_grads_hooks", [])


@functools.cache
def keep_hooks_from_piling_up(is_compiled: Callable[[torch.nn.Module], Any]) -> None:
    """Each time that checkpoints are turned on, as TRL does in every step, the embeddings get the same hook again.

    That would fail a guard each time. The new hook is dropped where the old one stays for good: its handle is lost.
    """

    def enable(theirs: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
        had_one = {id(handle.hooks_dict_ref()) for handle in _input_hooks(model)}
        result = theirs(*args, **kwargs)
        for handle in _input_hooks(model) if is_compiled(model) else ():
            names = [*map(_name, (hooks := handle.hooks_dict_ref()).values())]
            if id(hooks) in had_one and names[-2:-1] == names[-1:]:
                handle.remove()
        return result

    patch(_ADDS_INPUT_HOOKS, lambda theirs: wrapt.FunctionWrapper(theirs, enable))


def _name(function: Any) -> str:
    return f"{getattr(function, '__module__', '')}.{getattr(function, '__qualname__', '')}"


def _project(experts: Any, name: str, rows: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    weight = getattr(experts, name)
    rows = _LINEAR(rows.to(weight.dtype), weight.mT if experts.is_transposed else weight, index)
    return rows + getattr(experts, f"{name}_bias")[index] if experts.has_bias else rows


def experts_forward(
    experts: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> Any:
    """transformers sorts the tokens by expert, and in float32 loops over those on the host. Here no token moves."""
    rows = hidden_states[:, None].expand(-1, top_k_index.shape[1], -1)
    rows = _project(experts, "gate_up_proj" if experts.has_gate else "up_proj", rows, top_k_index)
    rows = experts._apply_gate(rows) if experts.has_gate else experts.act_fn(rows)
    rows = _project(experts, "down_proj", rows, top_k_index)
    return (rows * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


def _experts_agree(original: Callable[..., Any], experts: Any) -> bool:
    """On a sample, since each release of transformers gives experts more options."""
    weight = experts.down_proj
    if (
        type(weight) is not torch.nn.Parameter
        or getattr(experts, "_is_expert_parallel", False)
        or len(weight) != experts.num_experts
    ):
        return False
    if not (weight.is_cpu or expert_linear.has_kernel(weight)):
        return False
    dice, width = torch.Generator().manual_seed(0), weight.shape[2 if experts.is_transposed else 1]
    shares, index = torch.rand(16, len(weight), generator=dice).to(weight.device).topk(min(2, len(weight)))
    sample = torch.randn(16, width, generator=dice).to(weight), index, shares.to(weight)
    with torch.no_grad(), torch.autocast(weight.device.type, enabled=False):
        theirs, ours = (function(experts, *sample).float() for function in (original, experts_forward))
    return bool((ours - theirs).norm() <= max(8 * torch.finfo(weight.dtype).eps, 2e-3) * theirs.norm())


def replacement(function: Any, first: Callable[[], Any]) -> Callable[..., Any] | None:
    """What to trace in a function's place. `first` gives its first argument."""
    if _name(function) not in _EXPERTS:
        return None
    try:
        return experts_forward if _experts_agree(function, first()) else None
    except (AttributeError, IndexError, RuntimeError, ValueError):
        log.info("experts are left to transformers", exc_info=True)
        return None


def rests_on_its_object(function: Any, first: Callable[[], Any]) -> Callable[[], bool] | None:
    """For a method that Dynamo cannot trace, and whose result needs only its object: whether that is unchanged."""
    if _name(function) != _TEXT_CONFIG or not getattr(config := first(), "is_encoder_decoder", False):
        return None
    return functools.partial(dict.__eq__, vars(config), copy.deepcopy(vars(config)))


def is_undone(changed: Any) -> bool:
    """Whether a checkpoint may change this object. `kernels` sets one for each block, and then resets it."""
    return type(changed).__name__ == "CompileableContextVar"
