"""The steps of Adam, AdamW and SGD as torch's fused kernels, on the optimizer's own state.

A graph reads the learning rate and the count of steps from the device. The optimizer keeps both where it has them, so
its `state_dict()` and its scheduler see no difference.
"""

import functools
import inspect
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from ... import _torch_private as private
from .. import sources
from ..reasons import Cause, Unsupported
from ..skipping import weights

_STOCK = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)
_OF_ADAM = ("amsgrad", "weight_decay", "eps", "maximize", "decoupled_weight_decay")
_OF_SGD = ("weight_decay", "momentum", "dampening", "nesterov", "maximize")
_SETTINGS = (*dict.fromkeys((*_OF_ADAM, *_OF_SGD)), "betas", "fused", "capturable", "differentiable")


@functools.lru_cache(maxsize=16)
def _is_unpatched(function: Any) -> bool:
    codes = (getattr(each, "__code__", None) for each in (function, inspect.unwrap(function)))
    return all(code and sources.is_torchs_or_ours(code.co_filename) for code in codes)


def is_stock(optimizer: Any) -> bool:
    """Whether its step runs only torch's own code."""
    if type(optimizer) not in _STOCK or private.has_step_hooks(optimizer, but=weights.before_a_step):
        return False
    own = vars(optimizer).get("step")
    return _is_unpatched(type(optimizer).step) and (own is None or private.is_a_schedulers_wrapper(own))


def weights_of(owner: Any) -> list[torch.Tensor]:
    if isinstance(owner, torch.nn.Module):
        return [*owner.parameters()]
    return [weight for group in owner.param_groups for weight in group["params"]]


def key(optimizer: Any) -> Hashable:
    """All that a graph of its step has built in."""
    state, found = optimizer.state, list[Any]()
    for group in optimizer.param_groups:
        found += [str(value) if type(value) is list else value for value in map(group.get, _SETTINGS)]
        found += len(group["params"]), type(group["lr"])
        found += [t.data_ptr() for w in group["params"] for t in state.get(w, {}).values() if t is not None]
    return tuple(found)


class Group:
    """One parameter group's step, for those of its weights that have a gradient."""

    def __init__(self, optimizer: Any, number: int, stepped: list[torch.Tensor]) -> None:
        group, device = optimizer.param_groups[number], stepped[0].device
        self._number, self._is_adam = number, type(optimizer) is not torch.optim.SGD
        self._positions = [i for i, weight in enumerate(group["params"]) if any(weight is each for each in stepped)]
        settings = private.leaves([group.get(name) for name in _SETTINGS])
        is_known = optimizer.defaults.keys() <= {*_SETTINGS, "lr", "foreach"}
        if group["differentiable"] or not is_known or any(isinstance(each, torch.Tensor) for each in settings):
            raise Unsupported(Cause.OPTIMIZER, "its optimizer has a setting that a graph cannot hold")
        if any(weight.dtype not in (torch.float32, torch.bfloat16) or weight.device != device for weight in stepped):
            raise Unsupported(Cause.OPTIMIZER, "its weights are not all float32 or bfloat16, on one device")
        needs = "exp_avg" if self._is_adam else "momentum_buffer" if group["momentum"] else None
        if needs and any(optimizer.state.get(weight, {}).get(needs) is None for weight in stepped):
            raise Unsupported(Cause.WARM_UP, "its optimizer has no state yet")
        self._rate, self._known_rate = torch.empty((), dtype=torch.float32, device=device), None
        self._counts_on_host = self._is_adam and not (group["fused"] or group["capturable"])
        self._counts = torch.empty(len(stepped), dtype=torch.float32, device=device)
        self._known_counts: list[float] = []  # what the device has, or nothing while a step is under way
        self._next_counts: list[float] = []
        self._one = torch.ones((), dtype=torch.float32, device="cpu")

    def _of(self, optimizer: Any) -> tuple[dict[str, Any], list[torch.Tensor]]:
        group = optimizer.param_groups[self._number]
        return group, [group["params"][i] for i in self._positions]

    def _host_counts(self, optimizer: Any) -> list[torch.Tensor]:
        return [optimizer.state[weight]["step"] for weight in self._of(optimizer)[1]]

    def changed(self, optimizer: Any) -> list[torch.Tensor]:
        """The state that `run` writes to."""
        states = (optimizer.state.get(weight, {}).items() for weight in self._of(optimizer)[1])
        unread = "step" if self._counts_on_host else None
        own = [t for state in states for name, t in state if t is not None and name != unread]
        return [*own, self._counts] if self._counts_on_host else own

    def before(self, optimizer: Any) -> None:
        """The device gets whatever the script has changed."""
        if isinstance(rate := optimizer.param_groups[self._number]["lr"], torch.Tensor):
            self._rate.copy_(rate.reshape(()))
        elif rate != self._known_rate:
            self._rate.fill_(rate)
            self._known_rate = rate
        if self._counts_on_host:
            if (counts := [*map(float, self._host_counts(optimizer))]) != self._known_counts:
                self._counts.copy_(torch.tensor(counts, device="cpu"))
            self._known_counts, self._next_counts = [], [count + 1 for count in counts]

    def run(self, optimizer: Any, gradients: Mapping[int, torch.Tensor], skips: torch.Tensor | None) -> None:
        """The gradients are by their weights' ids. Nothing changes if `skips` holds 1."""
        group, stepped = self._of(optimizer)
        changed, slopes = [weight.detach() for weight in stepped], [gradients[id(weight)] for weight in stepped]

        def state(name: str) -> list[Any]:
            return [optimizer.state.get(weight, {}).get(name) for weight in stepped]

        options: dict[str, Any] = {name: group[name] for name in (_OF_ADAM if self._is_adam else _OF_SGD)}
        options |= {"fused": True, "lr": self._rate, "found_inf": skips}
        if not self._is_adam:
            return sgd(changed, slopes, state("momentum_buffer"), **options)
        largest = state("max_exp_avg_sq") if group["amsgrad"] else []
        counts = [*self._counts.unbind()] if self._counts_on_host else state("step")
        options["beta1"], options["beta2"] = group["betas"]
        adam(changed, slopes, state("exp_avg"), state("exp_avg_sq"), largest, counts, **options)

    def after(self, optimizer: Any) -> None:
        if self._counts_on_host:
            private.add_to_all(self._host_counts(optimizer), self._one)
            self._known_counts = self._next_counts
