"""Whether two runs of one graph agree, up to rounding."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ... import _torch_private as private
from ..reasons import Cause, Unsupported
from . import sketches

Results = Mapping[str, Any]  # tensors and other values, by their names in the report
# A difference of this size needs no explaining. That of float32 allows for long sums in another order.
_ALWAYS_ALLOWED = {torch.float64: 2**-36, torch.float32: 2**-14, torch.float16: 2**-9, torch.bfloat16: 2**-6}


class Summary(NamedTuple):
    """What is kept of a run."""

    exact: dict[str, Any]  # These must be equal.
    sketches: dict[str, torch.Tensor]


def sharing(tensors: Results, others: Results) -> dict[str, str]:
    """For each tensor of both, the first of `tensors` that has the same memory."""
    first: dict[int, str] = {}
    found = {}
    for name, value in (*tensors.items(), *others.items()):
        if _has_values(value):
            owner = first.get(storage := private.storage_id(value))
            found[f"the memory of {name}"] = f"shared with {owner}" if owner else "its own"
            if name in tensors:
                first.setdefault(storage, name)
    return found


def _has_values(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() > 0 and not value.is_meta


def _describe(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return f"{value.dtype} {[*value.shape]} on {value.device}{', with a gradient' if value.requires_grad else ''}"


def _on_host(vectors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """With one wait for the device, and not one for each."""
    found: dict[str, torch.Tensor] = {}
    for kind in {(each.device, each.dtype) for each in vectors.values()}:
        alike = {name: each for name, each in vectors.items() if (each.device, each.dtype) == kind}
        found |= zip(alike, torch.cat([*alike.values()]).cpu().split([*map(len, alike.values())]), strict=True)
    return {name: found[name] for name in vectors}


class Expectation:
    """The results of a run that is known to be right, and how far rounding has been seen to move each of them."""

    def __init__(self, results: Results, margin: float) -> None:
        """Another run may differ by `margin` times what has been seen."""
        tensors = {name: value for name, value in results.items() if _has_values(value)}
        self._typical = {name: sketches.typical_size(tensor) for name, tensor in tensors.items()}
        self._allowed = {name: _allowed(tensor.dtype) for name, tensor in tensors.items()}
        self._seen, self._margin = {name: [0.0, 0.0] for name in tensors}, margin
        self._expected = Summary({name: _describe(value) for name, value in results.items()}, {})
        self._expected = self.summary(results)

    def summary(self, results: Results) -> Summary:
        exact = {name: _describe(value) for name, value in results.items()}
        alike = [name for name in self._typical if name in exact and exact[name] == self._expected.exact[name]]
        return Summary(exact, {name: sketches.sketch(results[name], self._typical[name]) for name in alike})

    def _distances(self, summary: Summary) -> dict[str, list[float]]:
        """The largest difference of each result, which shows one wrong element, and the mean, which shows many."""
        distances = {}
        for name, found in summary.sketches.items():
            differences = (found - self._expected.sketches[name].to(found.device, non_blocking=True)).abs()
            distances[name] = torch.stack([differences.max(), differences.mean()])
        return {name: pair.tolist() for name, pair in _on_host(distances).items()}

    def move_to_host(self) -> None:
        """A sketch that stays on the device keeps the allocator from freeing the whole block that it lies in."""
        self._expected.sketches.update(_on_host(self._expected.sketches))

    def allow(self, results: Results) -> None:
        """These differ from the expected ones by rounding alone."""
        for name, distances in self._distances(self.summary(results)).items():
            self._seen[name] = [*map(max, self._seen[name], distances)]

    def demand(self, results: Results, subject: str) -> None:
        """Raise unless they agree."""
        found = self.summary(results)
        if difference := self.mismatch(found) or self.excess(found):
            raise Unsupported(Cause.MISMATCH, f"{subject}: {difference}")

    def mismatch(self, summary: Summary) -> str | None:
        """A difference that no rounding could explain. A summary may have only some of the results."""
        for name, found in summary.exact.items():
            if name in self._expected.exact and found != (expected := self._expected.exact[name]):
                return f"{name} is {found}, and should be {expected}"
        return None

    def excess(self, summary: Summary) -> str | None:
        """A difference beyond what rounding has been seen to do."""
        for name, distances in self._distances(summary).items():
            for how, distance, seen in zip(("up to", "a mean of"), distances, self._seen[name], strict=True):
                if not distance <= (limit := self._allowed[name] + self._margin * seen):
                    return f"{name} is off by {how} {distance:.2g} times its size, where rounding explains {limit:.2g}"
        return None


def _allowed(dtype: torch.dtype) -> float:
    return _ALWAYS_ALLOWED.get(dtype.to_real(), 0.0)
