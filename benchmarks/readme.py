"""Write the README's table of speeds from the tables of docs/performance.md and docs/results.md."""

import re
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

START, END = "<!-- benchmarks/report.py writes this table. -->", "<!-- End of the table. -->"


class Headline(NamedTuple):
    work: str
    group: str  # the heading of its table
    peer: str  # as that table's column names it
    case: str = ""  # a regular expression for the rows that count


HEADLINES = [
    Headline("float32 training step, `hw.accelerate()`", "float32 training step with accelerate", "torch"),
    Headline("the same", "float32 training step with accelerate", "TF32"),
    Headline("the same, with checkpointing", "checkpointed float32 training step with accelerate", "torch"),
    Headline("the same, under bfloat16 autocast", "bfloat16 autocast training step with accelerate", "torch"),
    Headline("programs that the host bounds, `hw.accelerate()`", "host-bound models with accelerate", "torch"),
    Headline("linear and convolution layers, both ways", "layers at torch's defaults, forward and backward", "eager"),
    Headline("float32 matmul, 4096³", "float32 matmul", "cuBLAS", "4096"),
    Headline(
        "float32 attention, both ways", "float32 attention with accelerate, seeded shapes, fastest plans", "torch"
    ),
    Headline("norms and cross entropy, both ways", "norms and the loss, forward and backward", "torch"),
    Headline("bfloat16 matmul", "bfloat16 matmul, seeded shapes", "cuBLAS"),
    Headline("the same, in odd multiples of 8", "bfloat16 matmul, sides that are odd multiples of 8", "cuBLAS"),
    Headline("bfloat16 linear + bias + gelu", "bfloat16 linear + bias + gelu, seeded shapes", "cuBLASLt"),
    Headline("float16 conv + bias + relu", "float16 channels-last conv + bias + relu", "cuDNN fused"),
    Headline("EML loss and gradient", "EML, full trees of depth 4", "torch.compile", "gradient"),
    Headline("wgpu through Vulkan, float32 training step", "wgpu, float32", "CUDA", "step"),
]


def _tables(docs: Path) -> Iterator[tuple[str, str, list[dict[str, str]]]]:
    """Each table's device, heading and rows, in the pages' order."""
    for page in ("performance.md", "results.md"):
        for section in (docs / page).read_text("utf-8").split("\n## ")[1:]:
            device, *groups = section.split("\n### ")
            for group in groups:
                cells = [line.strip("| ").split(" | ") for line in group.splitlines() if line.startswith("|")]
                rows = [dict(zip(cells[0], row, strict=False)) for row in cells[2:] if row[0] != "geometric mean"]
                yield device.partition(" (")[0], group.splitlines()[0], rows


def _summary(ratios: list[float]) -> str:
    mean = f"**{statistics.geometric_mean(ratios):.2f}x**"
    return mean if len(ratios) == 1 else f"{mean} ({min(ratios):.2f} to {max(ratios):.2f})"


def table(docs: Path) -> str:
    """A headline takes the first device that has its table."""
    lines = ["| work | cases | peer | wall time | GPU time | card |", "| --- | --- | --- | --- | --- | --- |"]
    tables = list(_tables(docs))
    for work, heading, peer, case in HEADLINES:
        found = [(device, rows) for device, group, rows in tables if group == heading and f"vs {peer}" in rows[0]]
        if not found:
            continue
        device, rows = found[0]
        cells = [row[f"vs {peer}"] for row in rows if re.search(case, row["case"])]
        # A cell has the ratio of GPU times and then that of wall times, or else only the latter.
        ratios = [[float(number) for number in re.findall(r"[\d.]+", cell)] for cell in cells]
        gpu = _summary([pair[0] for pair in ratios]) if len(ratios[0]) == 2 else ""
        wall = _summary([pair[-1] for pair in ratios])
        lines.append(f"| {work} | {len(cells)} | {peer} | {wall} | {gpu} | {device.removeprefix('NVIDIA ')} |")
    return "\n".join(lines)


def rewrite(readme: Path, docs: Path) -> None:
    head, _, rest = readme.read_text("utf-8").partition(START)
    readme.write_text(f"{head}{START}\n\n{table(docs)}\n\n{END}{rest.partition(END)[2]}", "utf-8")
