"""The one way in which we change another package's code. A target is written `package.module:Class.attribute`."""

import contextlib
import pkgutil
import re
from collections.abc import Callable, Iterator
from typing import Any

from ..errors import HwselError


class PatchError(HwselError):
    """This version of the package lacks what we would change."""


def find(target: str) -> Any:
    try:
        return pkgutil.resolve_name(target)
    except (ImportError, AttributeError) as error:
        raise PatchError(f"{target} is missing") from error


def replace(target: str, make: Callable[[Any], Any]) -> Callable[[], None]:
    """Set the target to `make(original)`. It returns the function that puts the original back."""
    original, name = find(target), re.split("[:.]", target)[-1]
    owner = find(target[: -len(name) - 1])
    is_inherited = name not in vars(owner)
    setattr(owner, name, make(original))
    return lambda: delattr(owner, name) if is_inherited else setattr(owner, name, original)


@contextlib.contextmanager
def replacing(target: str, make: Callable[[Any], Any]) -> Iterator[None]:
    undo = replace(target, make)
    try:
        yield
    finally:
        undo()


def wrapping(target: str, wrapper: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Inside the block, each call of that function is `wrapper(original, *args, **kwargs)`."""
    return replacing(target, lambda original: lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def overriding(config: str, settings: dict[str, Any]) -> Any:
    """A context manager that changes some settings of one of torch's config modules."""
    for name in settings:
        find(f"{config}:{name}")
    return find(config).patch(settings)
