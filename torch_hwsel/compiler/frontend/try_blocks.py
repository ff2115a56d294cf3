"""Which `try` statements surround an instruction. It reads bytecode, since a prompt has no source."""

import dis
import types

_PROLOGUE = ("PUSH_EXC_INFO", "NOP", "CACHE")
_ENDS = ("RERAISE", "RAISE_VARARGS", "RETURN_VALUE", "POP_EXCEPT", "POP_TOP")


def _targets(code: types.CodeType, offset: int) -> list[int]:
    """The offsets of the handlers that an exception would pass through."""
    entries, found = dis.Bytecode(code).exception_entries, []  # type: ignore[attr-defined]
    while entry := next((each for each in entries if each.start <= offset < each.end), None):
        if (offset := entry.target) in found:
            break
        found.append(offset)
    return found


def _clause(instructions: list[dis.Instruction]) -> tuple[str, list[str]] | None:
    """The keyword of the handler that starts with these, and the names in an `except`. None for Python's own."""
    if instructions[0].opname != "PUSH_EXC_INFO":
        return None
    first, *_ = body = [each for each in instructions if each.opname not in _PROLOGUE]
    if first.opname == "WITH_EXCEPT_START":
        return None
    if first.opname == "POP_TOP":
        return "except", ["BaseException"]
    for position, each in enumerate(body):
        if "EXC_MATCH" in each.opname or each.opname == "CHECK_EG_MATCH":
            return "except", [before.argval for before in body[:position] if isinstance(before.argval, str)]
        if each.opname in _ENDS:
            break
    return "finally", []


def around(code: types.CodeType, offset: int) -> list[tuple[str, list[str]]]:
    """Each clause is `finally`, or `except` with the names of what it catches first."""
    if not (targets := _targets(code, offset)):
        return []
    instructions = [*dis.get_instructions(code)]
    clauses = (_clause([each for each in instructions if each.offset >= target]) for target in targets)
    return [clause for clause in clauses if clause]
