"""Print the API reference, from the public names' signatures and docstrings: python docs/reference.py > docs/api.md"""

import enum
import inspect
from collections.abc import Iterator
from typing import Any

import torch_hwsel as hw

_HEAD = """# API reference

<!-- docs/reference.py writes this page from the docstrings. -->

`import torch_hwsel as hw`. The [ops](ops.md) under `torch.ops.hwsel` have their own page."""


def _parameters(function: Any) -> str:
    """Without the annotations, which print differently in each version of Python."""
    own = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in own]))


def _text(thing: Any) -> str:
    prose, prompt, example = inspect.cleandoc(thing.__doc__ or "").partition(">>> ")
    return f"{prose}```pycon\n{prompt}{example}\n```" if example else prose


def _sections(name: str, thing: Any, level: int) -> Iterator[str]:
    if inspect.ismodule(thing):
        for member in sorted(thing.__all__, key=str.lower):
            yield from _sections(f"{name}.{member}", getattr(thing, member), level)
        return
    is_class = inspect.isclass(thing)
    is_made_by_users = is_class and not issubclass(thing, Exception | enum.Enum) and thing is not hw.Decision
    call = _parameters(thing) if is_made_by_users or inspect.isroutine(thing) else ""
    yield f"{'#' * level} `{name}{call}`\n\n{_text(thing)}"
    for member, value in vars(thing).items() if is_class else ():
        if not member.startswith("_") and (inspect.isroutine(value) or isinstance(value, property)):
            if getattr(thing, member).__doc__:
                yield from _sections(f"{name}.{member}", getattr(thing, member), level + 1)


def page() -> str:
    return "\n\n".join([_HEAD, *_sections("hw", hw, 2)]) + "\n"


if __name__ == "__main__":
    print(page(), end="")
