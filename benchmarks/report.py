"""Turn pytest-benchmark's JSON into the tables of docs/performance.md and docs/results.md, and their summaries.

    python -m benchmarks.report results/*.json

A later file's result for a device and case replaces an earlier one's. Tables with no result stay as they are,
unless torch's version has changed for their device.
"""

import argparse
import collections
import json
import re
import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from . import pages, summaries

DOCS = Path(__file__).parent.parent / "docs"
HEADLINE = re.compile(
    r"hw\.compile, (\w+ training step|bfloat16 models|generation|fine-tuning)"
)  # the groups of performance.md
Result = dict[str, Any]


def ratios(result: Result, mode: str | None = None) -> dict[str, float]:
    """Each peer's time over ours."""
    times = result[mode or ("replayed" if "replayed" in result else "eager")]
    return {peer: seconds / times["hwsel"] for peer, seconds in times.items() if peer != "hwsel"}


def duration(seconds: float) -> str:
    return (
        f"{seconds * 1e6:.1f} µs"
        if seconds < 1e-3
        else f"{seconds * 1e3:.1f} ms"
        if seconds < 1
        else f"{seconds:.1f} s"
    )


def means(results: list[Result]) -> dict[str, str]:
    """The cells of the geometric mean's row."""

    def mean(peer: str, mode: str | None = None) -> float:
        return statistics.geometric_mean(ratios(result, mode)[peer] for result in results)

    shared = [peer for peer in ratios(results[0]) if all(peer in ratios(result) for result in results)]
    both = all("replayed" in result for result in results)
    return {
        f"vs {peer}": f"**{mean(peer):.2f}x**" + (f" ({mean(peer, 'eager'):.2f}x)" if both else "") for peer in shared
    }


def row(result: Result) -> dict[str, str]:
    if "cells" in result:  # It is no race.
        return {"case": result["case"], **result["cells"]}
    times, eager = result.get("replayed", result["eager"]), ratios(result, "eager")
    cells = {"case": result["case"], "time": duration(times["hwsel"])}
    for peer, ratio in ratios(result).items():
        cells[f"vs {peer}"] = f"{ratio:.2f}x" + (f" ({eager[peer]:.2f}x)" if "replayed" in result else "")
    if "stall" in result:
        cells["stall"] = f"{result['stall']:.0f} s"
    if "host" in result:
        cells["host time"] = duration(result["host"])
    if "share" in result:
        cells["of limit"] = f"{result['share']:.0%}"
    if errors := result.get("errors"):
        cells["error"] = " / ".join(f"{error:.1e}" for error in errors.values())
    if peaks := result.get("peaks"):
        cells["peak memory"] = f"{peaks['hwsel'] / peaks['torch']:.2f}x"
    if reserved := result.get("reserved"):
        cells["reserved memory"] = " / ".join(f"{reserved[name] / reserved['eager']:.2f}x" for name in [*reserved][:-1])
    return cells | ({"first call": duration(result["first_call"])} if "first_call" in result else {})


def table(results: list[Result]) -> list[str]:
    rows = [row(result) for result in results]
    if len(rows) > 3 and "eager" in results[0] and means(results):
        rows.append({"case": "geometric mean"} | means(results))
    columns = sorted(
        {name: None for cells in rows for name in cells}, key=lambda n: (n not in ("case", "time"), n[:3] != "vs ")
    )
    return pages.markdown(rows, columns)


def chart(docs: Path) -> None:
    """The first device's cases, from both pages. Each is a dot: its ratio to its table's first peer."""
    device, section = next(iter(pages.read(docs / "performance.md")[1].items()))
    series = {
        f"{heading} ({peer})": [pages.numbers(row[peer])[0] for row in rows if row.get(peer)]
        for name, heading, rows in pages.tables(docs)
        if name == device and (peer := next((column for column in rows[0] if column.startswith("vs ")), None))
    }
    figure = Figure(figsize=(11, 0.36 * len(series) + 1.2), layout="constrained")
    axes = figure.subplots()
    for height, values in enumerate(reversed(series.values())):
        axes.scatter(values, [height] * len(values), c=["#1b6ca8" if v >= 1 else "#c8553d" for v in values], zorder=2)
    axes.axvline(1, color="0.3", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(lambda x, _: f"{x:g}x" if x >= 1 else f"1/{1 / x:g}x")
    axes.set_yticks(range(len(series)), [*reversed(series)])
    axes.set(title=section.heading, xlabel="speed relative to the peer; one dot a case")
    axes.grid(color="0.9")
    figure.savefig(docs / "performance.png", dpi=110)


def with_notes(lines: list[str], results: list[Result]) -> list[str]:
    """A note takes the place of the one that has the same words."""
    notes = [*lines, *(f"- {result['note']}" for result in results)]
    return [*{re.sub(r"[\d.,+-]+", "", note): note for note in notes}.values()]


def rewrite(page: Path, devices: dict[str, dict[str, list[Result]]], headline: bool) -> None:
    """A device keeps its place on the page, and so does a table."""
    head, sections = pages.read(page)
    for device, groups in sorted(devices.items(), key=lambda item: -len(item[1])):
        versions = {result["torch"] for results in groups.values() for result in results if "torch" in result}
        section = sections.get(device, pages.Section(device))
        if versions and (heading := ", torch ".join([device, *sorted(versions)])) != section.heading:
            section = pages.Section(heading)
        for group, results in groups.items():
            if group == pages.NOTES and not headline:
                section.parts[group] = with_notes(section.parts.get(group, []), results)
            elif group != pages.NOTES and bool(HEADLINE.search(group)) == headline:
                section.parts[group] = table(results)
        if section.parts:
            sections[device] = section
    parts = [pages.MARKER, *([] if headline else ["![Each case's speed relative to its peer](performance.png)"])]
    page.write_text(head + "\n\n".join([*parts, *map(str, sections.values())]) + "\n", "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--docs", type=Path, default=DOCS, help="the folder of performance.md")
    options = parser.parse_args()
    latest = {
        (run["extra_info"]["device"], run["fullname"]): run["extra_info"]
        for file in options.files
        for run in json.loads(file.read_bytes())["benchmarks"]
        if "device" in run["extra_info"]
    }
    devices: dict[str, dict[str, list[Result]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    for (device, _), result in latest.items():
        devices[device][result.get("group", pages.NOTES)].append(result)

    rewrite(options.docs / "performance.md", devices, headline=True)
    rewrite(options.docs / "results.md", devices, headline=False)
    chart(options.docs)
    summaries.rewrite(options.docs)


if __name__ == "__main__":
    main()
