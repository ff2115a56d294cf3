"""Describe the public API as data. api.json is this description of the last release.

python -m tests.released.api > tests/released/api.json
"""

import enum
import inspect
import json

import torch

import torch_hwsel as hw
from torch_hwsel import cli


def _parameters(function):
    return [
        f"{p.kind.name.lower()} {p.name}" + ("" if p.default is p.empty else f"={p.default!r}")
        for p in inspect.signature(function).parameters.values()
    ]


def _ours(thing):
    return thing.__module__.startswith("torch_hwsel")


def _public(name, thing):
    """Each name that `thing` offers, with its parameters, or for a value an empty list."""
    if inspect.ismodule(thing):
        for member in thing.__all__:
            yield from _public(f"{name}.{member}", getattr(thing, member))
    elif inspect.isclass(thing):
        bases = [base for base in thing.__mro__[1:] if not base.__name__.startswith("_") and base is not object]
        yield from ((f"{name} is a {base.__name__}", []) for base in bases)
        if not issubclass(thing, Exception | enum.Enum) and thing is not hw.Decision:
            yield name, _parameters(thing)
        members = {member for base in thing.__mro__ if _ours(base) for member in vars(base)}
        for member in sorted(members | set(getattr(thing, "__dataclass_fields__", ()))):
            if not member.startswith("_"):
                yield from _public(f"{name}.{member}", getattr(thing, member, None))
    else:
        yield name, _parameters(thing) if inspect.isroutine(thing) else []


def describe():
    found = dict(_public("hw", hw))
    for schema in torch._C._jit_get_all_schemas():
        if schema.name.startswith("hwsel::") and not schema.name.startswith("hwsel::_"):
            found[str(schema)] = []
    for command, parser in cli._parser()._subparsers._group_actions[0].choices.items():
        for action in parser._actions:
            for flag in action.option_strings or [action.dest]:
                found[f"hwsel {command} {flag}, nargs={action.nargs}, default={action.default}"] = []
    return dict(sorted(found.items()))


if __name__ == "__main__":
    print("{\n" + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in describe().items()) + "\n}")
