"""The matrix product for a few rows, where a tile would mostly multiply padding. It stages nothing."""

from typing import NamedTuple

from . import shader
from .access import Form
from .folds import Team


class Strip(NamedTuple):
    rows: int  # that a thread keeps, of one column
    team: Team  # that shares the column's K
    run: int  # values of K that a thread loads together, so that their waits for memory overlap
    is_whole: bool  # whether those are all of K


def generate(choice: tuple[Form, Strip], writable: tuple[bool, ...]) -> str:
    form, (rows, team, run, is_whole) = choice
    sums = [f"sum{m}" for m in range(rows)]
    multiply = "".join(
        f"let b{j} = used(get_b(z, column, k + {j * team.lanes}));"
        + "".join(f"sum{m} = fma(used(get_a(z, top + {m}, k + {j * team.lanes})), b{j}, sum{m});" for m in range(rows))
        for j in range(run)
    )
    if is_whole:  # Each k is then a constant, and so is a convolution's tap.
        multiply = f"let k = 0; {multiply}"
    else:
        multiply = f"""for (var step = 0; step < steps; step++) {{
          let k = (part * steps + step) * {run * team.lanes} + i32({team.lane}); {multiply}
        }}"""
    return shader.program(
        form.functions(writable) + team.memory(rows),
        f"""{form.place(rows, team.seats)}
        let column = left + i32({team.seat});
        {"".join(f"var {name} = 0.0;" for name in sums)}
        {multiply} {team.fold(sums, "add")}
        if {team.lane} == 0u {{ {"".join(f"put(part, z, top + {m}, column, sum{m});" for m in range(rows))} }}""",
    )
