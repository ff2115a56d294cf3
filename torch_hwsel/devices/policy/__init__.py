"""Facts about a machine, requests, rules and the decision. None of it uses torch or does any I/O."""

from .decision import Decision, decide, load, printable

__all__ = ["Decision", "decide", "load", "printable"]
