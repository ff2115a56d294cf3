"""Write the README's table of gains and the performance page's overview, from the tables of the two pages."""

import re
import statistics
from pathlib import Path
from typing import NamedTuple

from . import pages

START, END = "<!-- benchmarks/report.py writes this table. -->", "<!-- End of the table. -->"
COMPILE, ACCELERATE = "`hw.compile(model)`", "`hw.accelerate()`"
FINE_TUNING = "hw.compile, fine-tuning"
GENERATION, STATIC_CACHE = "hw.compile, generation", "transformers' static cache"
FIRST_STEPS = "hw.compile, the first 30 steps from empty caches"


class Gain(NamedTuple):
    dtype: str
    work: str
    line: str
    group: str  # the heading of its table, which must have the same models as every other's


GAINS = [
    Gain("bfloat16", "training", COMPILE, "hw.compile, bfloat16 training step"),
    Gain("bfloat16", "inference", COMPILE, "hw.compile, bfloat16 inference"),
    Gain("float32", "training", COMPILE, "hw.compile, float32 training step"),
    Gain("float32", "inference", COMPILE, "hw.compile, float32 inference"),
    Gain("float32", "training", ACCELERATE, "float32 training step with accelerate"),
]
# Each column of peers, and the names that the tables have for it. Where torch.compile cannot run, eager mode stands in.
PEERS = {
    "vs eager": ["eager", "torch"],
    "vs eager, TF32 on": ["eager with TF32", "TF32"],
    "vs `torch.compile`": ["reduce-overhead", "eager"],
    "vs `torch.compile`, TF32 on": ["reduce-overhead with TF32", "eager with TF32"],
}


class Headline(NamedTuple):
    work: str
    group: str
    peer: str  # as that table's column names it
    case: str = ""


HEADLINES = [
    Headline(
        "bfloat16 step, `hw.compile`, not tuned on",
        "hw.compile, bfloat16 models that were not tuned on",
        "reduce-overhead",
    ),
    Headline("float32 step, `hw.compile`", "hw.compile, float32 training step", "accelerate()"),
    Headline(
        "checkpointed float32 step, `hw.accelerate()`", "checkpointed float32 training step with accelerate", "torch"
    ),
    Headline("bfloat16 step, `hw.accelerate()`", "bfloat16 autocast training step with accelerate", "torch"),
    Headline("programs that the host bounds, `hw.accelerate()`", "host-bound models with accelerate", "torch"),
    Headline("wgpu through Vulkan, float32 training step", "wgpu, float32", "CUDA", "step"),
    Headline("the same, compiled", "wgpu, float32, compiled", "CUDA", "step"),
]


def _find(tables: list[pages.Table], group: str, case: str) -> tuple[str, list[pages.Row]]:
    """The first device that has that table, and its rows. Without one, there are none."""
    for device, heading, rows in tables:
        if heading == group:
            card = device.partition(" (")[0].removeprefix("NVIDIA ")
            return card, [row for row in rows if re.search(case, row["case"])]
    return "", []


def _summary(ratios: list[float]) -> str:
    mean = f"**{statistics.geometric_mean(ratios):.2f}x**"
    return mean if len(ratios) == 1 else f"{mean} ({min(ratios):.2f} to {max(ratios):.2f})"


def _stall(docs: Path, tables: list[pages.Table], gain: Gain, rows: list[pages.Row]) -> str:
    if gain.line == ACCELERATE:
        cells = re.findall(r"`accelerate` adds ([\d.]+) s from empty", (docs / "results.md").read_text("utf-8"))
    else:
        rows = _find(tables, FIRST_STEPS, f", {gain.dtype}")[1] if gain.work == "training" else rows
        cells = [row["stall"] for row in rows if row.get("stall") not in (None, "", "0 s")]
    if not (seconds := [round(pages.numbers(cell)[0]) for cell in cells]):
        return ""
    return f"{min(seconds)} to {max(seconds)} s" if len(set(seconds)) > 1 else f"{seconds[0]} s"


def _ratio(row: pages.Row, names: list[str]) -> float | None:
    return next((pages.numbers(row[f"vs {name}"])[-1] for name in names if row.get(f"vs {name}")), None)


def gains(docs: Path) -> str:
    tables, lines, covered = [*pages.tables(docs)], [], set()
    for gain in GAINS:
        card, rows = _find(tables, gain.group, "")
        covered.add((card, frozenset(row["case"].partition(" (")[0] for row in rows)))
        cells = {"precision": gain.dtype, "work": gain.work, "add this line": gain.line}
        for column, names in PEERS.items():
            ratios = [ratio for row in rows if (ratio := _ratio(row, names))]
            cells[column] = _summary(ratios) if ratios else ""
        lines.append(cells | {"first stall": _stall(docs, tables, gain, rows)})
    if len(covered) > 1:
        raise ValueError(f"the README's rows must cover the same models on one card, not {covered}")
    return "\n".join(pages.markdown(lines, ["precision", "work", "add this line", *PEERS, "first stall"]))


def jobs(docs: Path) -> str:
    """The fine-tuning jobs, each beside the fastest of its peers."""
    lines = []
    for row in _find([*pages.tables(docs)], FINE_TUNING, "")[1]:
        ratios = {name[3:]: pages.numbers(cell)[0] for name, cell in row.items() if name.startswith("vs ") and cell}
        best = min(ratios, key=ratios.__getitem__)
        cells = {"fine-tuning job": row["case"], "vs eager": f"**{row['vs informed eager']}**"}
        cells["vs the best peer"] = f"**{ratios[best]:.2f}x** ({best.removeprefix('informed ')})"
        lines.append(cells | {"peak memory": row["peak memory"], "first stall": row["stall"]})
    return "\n".join(pages.markdown(lines, [*lines[0]])) if lines else ""


def generation(docs: Path) -> str:
    columns = ["a token", "vs eager", f"vs {STATIC_CACHE}"]
    rows = _find([*pages.tables(docs)], GENERATION, "")[1]
    lines = [{"`generate`": row["case"]} | {name: row[name] for name in columns} for row in rows]
    return "\n".join(pages.markdown(lines, [*lines[0]])) if lines else ""


def front_page(docs: Path) -> str:
    return "\n\n".join(filter(None, (jobs(docs), generation(docs), gains(docs))))


def overview(docs: Path) -> str:
    tables, lines = [*pages.tables(docs)], []
    for work, group, peer, case in HEADLINES:
        card, rows = _find(tables, group, case)
        if ratios := [pages.numbers(row[f"vs {peer}"]) for row in rows if row.get(f"vs {peer}")]:
            cells = {"work": work, "cases": str(len(ratios)), "peer": peer, "card": card}
            lines.append(cells | {"wall time": _summary([pair[-1] for pair in ratios])})
    return "\n".join(pages.markdown(lines, ["work", "cases", "peer", "wall time", "card"]))


def rewrite(docs: Path) -> None:
    for page, table in ((docs.parent / "README.md", front_page), (docs / "performance.md", overview)):
        if page.exists() and START in (text := page.read_text("utf-8")):
            head, _, rest = text.partition(START)
            page.write_text(f"{head}{START}\n\n{table(docs)}\n\n{END}{rest.partition(END)[2]}", "utf-8")
