"""The tables of docs/performance.md and docs/results.md. Those pages are the only record of past measurements."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

MARKER = "<!-- benchmarks/report.py writes everything below. -->"
NOTES = "Other figures"  # the heading of a section's list
Row = dict[str, str]


@dataclass
class Section:
    """One device's figures."""

    heading: str  # the device, and torch's version
    parts: dict[str, list[str]] = field(default_factory=dict)  # the lines under each of its headings

    def __str__(self) -> str:
        parts = sorted(self.parts.items(), key=lambda part: part[0] == NOTES)
        return "\n\n".join([f"## {self.heading}", *("\n".join([f"### {name}", "", *lines]) for name, lines in parts)])


class Table(NamedTuple):
    device: str
    heading: str
    rows: list[Row]


def read(page: Path) -> tuple[str, dict[str, Section]]:
    """The text above the marker, and each device's section."""
    head, _, written = page.read_text("utf-8").partition(MARKER)
    sections = {}
    for text in written.split("\n## ")[1:]:
        (heading,), *parts = ([*filter(None, part.splitlines())] for part in text.split("\n### "))
        sections[heading.partition(", torch ")[0]] = Section(heading, {name: lines for name, *lines in parts})
    return head, sections


def tables(docs: Path) -> Iterator[Table]:
    """In the pages' order, without their means."""
    for page in ("performance.md", "results.md"):
        for device, section in read(docs / page)[1].items():
            for heading, lines in section.parts.items():
                if cells := [line.strip("| ").split(" | ") for line in lines if line.startswith("|")]:
                    rows = [dict(zip(cells[0], row, strict=False)) for row in cells[2:] if row[0] != "geometric mean"]
                    yield Table(device, heading, rows)


def numbers(cell: str) -> list[float]:
    """A ratio's cell has that of GPU times and then that of wall times, or else only the latter."""
    return [float(number) for number in re.findall(r"\d+\.?\d*", cell)]


def markdown(rows: list[Row], columns: list[str]) -> list[str]:
    lines = [columns, ["---"] * len(columns), *([row.get(name, "") for name in columns] for row in rows)]
    return ["| " + " | ".join(line) + " |" for line in lines]
