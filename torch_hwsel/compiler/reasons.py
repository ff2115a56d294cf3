"""Why a call, or a part of one, takes a slower route, and what the user can do about it."""

import enum
import logging
from typing import NamedTuple

import torch

from .. import _torch_private as private
from .._switches import is_on
from ..errors import HwselError

log = logging.getLogger("torch_hwsel")
STRICT = "HWSEL_COMPILE_STRICT"
EAGER_PART, NOT_REPLAYED = "a part runs eagerly", "a part is not replayed"  # two of a reason's effects


@enum.unique
class Cause(enum.Enum):
    """Each value is the remedy."""

    WARM_UP = "Keep calling it: a steady loop is compiled at its 6th step, and replayed from its 9th."
    VARYING_SHAPES = "Pad batches to a few fixed sizes, and drop a short last batch."
    MOVING_WEIGHTS = "Update weights and buffers in place, and do not replace them."
    MANY_SIGNATURES = "Call the model with fewer combinations of arguments, or compile its parts one by one."
    FAILING_GUARD = "Keep that value the same from call to call, or pass it in a tensor."
    CHANGING_NUMBER = "Keep that number in a tensor, and update the tensor in place."
    GRAPH_BREAK = "Rewrite that line with tensor ops alone, or move it out of the model's call."
    DATA_DEPENDENT = "Keep sizes and branches independent of tensors' values, with masks or `torch.where`."
    UNSUPPORTED_OP = "Use dense tensors and torch's own ops there, if that part takes much of the time."
    NOT_SKIPPED = "Where you can, read only the loss, and pool one position from each row."
    MUTATION = "Compute a new tensor there, and change none in place or through `.data`."
    CHECKPOINT = "If that is a checkpoint, turn it off where memory allows, and pass `use_reentrant=False` elsewhere."
    TRANSFORM = "Call the model outside that hook, mode or transform."
    HIGHER_ORDER = "Compile only the parts that such gradients do not pass through."
    COLLECTIVE = "Compile the blocks between the collectives one by one."
    OWN_LOOP = "transformers' own steps serve this. If you can do without it, `generate` is faster."
    EAGER_KERNELS = "Nothing is needed: a graph of eager mode's kernels serves those steps."
    OPTIMIZER = "Step Adam, AdamW or SGD right after the backward, with no hooks. Others may take `fused=True`."
    NEEDS_HOST = "Keep that part's tensors on one GPU, and move what needs the CPU out of the model's call."
    LARGE_TENSORS = "Nothing is needed: launching this part takes less time than a replay's copies would."
    NO_BACKWARD = "Run each call's backward before the next call, or use `torch.no_grad()` where there is none."
    THREADS = "Let each model reach its 9th call before other threads start to call compiled models."
    MEMORY = "Use a smaller batch, or fewer different shapes."
    NO_COMPILER = "Use a device that has one, or remove `hw.compile`."
    NO_GRAPHS = "On an NVIDIA card, use torch's native allocator. Other cards have no faster route."
    NO_GAIN = "Remove `hw.compile` from this model, or give each call more work."
    TORCH_VERSION = "Upgrade torch-hwsel, or install a version of torch that its docs name."
    MISMATCH = "The results are still right. Try another version of torch, and report it to us."
    FAILURE = f"The results are still right. Set {STRICT}=1 for the traceback, and report it to us."


class Reason(NamedTuple):
    cause: Cause
    detail: str
    place: str = ""  # a file and a line
    effect: str = ""  # what runs slower, unless that is the whole call

    def at(self, effect: str, place: str) -> "Reason":
        return self._replace(effect=effect, place=self.place or place)

    def __str__(self) -> str:
        place = f" ({self.place})" if self.place else ""
        return f"{self.effect}{place}: {self.detail}" if self.effect else f"{self.detail}{place}"


class Unsupported(Exception):
    """A graph must not be compiled, or not be captured. Nothing has gone wrong."""

    def __init__(self, cause: Cause, detail: str, place: str = "") -> None:
        super().__init__(detail)
        self.reason = Reason(cause, detail, place)


class StrictError(HwselError):
    """A failure of the compiler's, which would otherwise have sent the call to a slower route."""


def summary(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line:.200}"


def absorb(error: BaseException, work: str = "compiling") -> Reason:
    """The reason to go on by a slower route. A failure is logged, and in strict mode raised."""
    error = getattr(error, "inner_exception", error)  # Dynamo wraps the errors of its backend.
    if isinstance(error, StrictError):
        raise error
    if isinstance(error, Unsupported):
        reason = error.reason
    elif isinstance(error, torch.OutOfMemoryError):
        reason = Reason(Cause.MEMORY, f"{work} ran out of memory")
    elif isinstance(error, private.PatchError):
        reason = Reason(Cause.TORCH_VERSION, f"we cannot adapt torch {torch.__version__}, where {error}")
    else:
        reason = Reason(Cause.FAILURE, f"{work} failed: {summary(error)}")
    if reason.cause in (Cause.FAILURE, Cause.MISMATCH, Cause.TORCH_VERSION):
        log.info("%s", reason, exc_info=error)
        if is_on(STRICT):
            raise StrictError(f"{reason}. Without {STRICT}, the call would go on by a slower route") from error
    return reason
