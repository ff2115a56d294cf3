"""Find a formula for noisy data: search over EML trees, and fit each one's constants by gradient descent.

python examples/eml_regression.py                    # recovers exp(x0) - ln(x1) and ln(x0)
python examples/eml_regression.py data.csv [--target COLUMN] [--decimal ,]
"""

import argparse
import csv
import itertools
import random
import re
from pathlib import Path

import sympy
import torch
from matplotlib.figure import Figure
from tqdm import trange

import torch_hwsel as hw
from torch_hwsel.eml import Forest

POPULATION, SURVIVORS, STEPS, SEARCH_ROWS = 600, 40, 30, 256
LEAF = re.compile(r"x\d+|-?\d[\d.]*(?:e[-+]?\d+)?")


def shape_of(tree: str) -> str:
    """The tree with every constant at 1, where identities such as eml(x, 1) = exp(x) hold."""
    return LEAF.sub(lambda leaf: leaf[0] if leaf[0].startswith("x") else "1", tree)


def scores(forest: Forest, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """Lower is better: the log of the error, plus a charge for each node and for each constant that is not 1."""
    with torch.no_grad():
        errors = forest.mse(x, y).nan_to_num(torch.inf).cpu() + 1e-10 * y.square().mean().item()
    sizes = [
        tree.count("eml") + sum(leaf != "1" and leaf[0] != "x" for leaf in LEAF.findall(tree))
        for tree in forest.expressions()
    ]
    return errors.log() + 0.03 * torch.tensor(sizes)


def meets_a_guard(tree: str, x: torch.Tensor) -> bool:
    """Whether, on some row, eml clamps an operand. The printed formula would then not be the fitted one."""
    forest = Forest.parse(tree)
    constants, stack = iter(forest.constants.detach()), []
    for token in forest.program.tolist():
        if token == -1:
            right, left = stack.pop(), stack.pop()
            if not ((left.abs() <= 50) & (right >= 1e-12)).all():
                return True
            stack.append(left.exp() - right.log())
        else:
            stack.append(next(constants) if token == -2 else x[:, token].cpu())
    return False


def fit(trees: list[str], x: torch.Tensor, y: torch.Tensor) -> list[str]:
    forest = Forest.parse(trees).to(x.device)
    optimizer = torch.optim.Adam(forest.parameters(), lr=0.05)
    for _ in range(STEPS):
        optimizer.zero_grad()
        (forest.mse(x, y) + 1e-12).log().sum().backward()
        forest.constants.grad.masked_fill_(~forest.constants.grad.isfinite(), 0)
        optimizer.step()
    return forest.expressions()


def mutate(tree: str, sprouts: list[str]) -> str:
    leaf = random.choice(list(LEAF.finditer(tree)))
    return tree[: leaf.start()] + random.choice(sprouts) + tree[leaf.end() :]


def search(x: torch.Tensor, y: torch.Tensor, generations: int, label: str) -> str:
    best, features = ["x0"], x.shape[1]
    for _ in (progress := trange(generations, desc=label)):
        fresh = list(dict.fromkeys(map(shape_of, Forest.random(8 * POPULATION, features, 3).expressions())))
        sprouts = [tree for depth in (0, 1, 2) for tree in Forest.random(50, features, depth).expressions()]
        children = [mutate(random.choice(best), sprouts) for _ in range(POPULATION // 2 if len(best) > 1 else 0)]
        trees = best + children + fresh[: POPULATION - len(children)]
        rows = torch.randperm(len(x))[:SEARCH_ROWS].to(x.device)
        trees = list(dict.fromkeys(trees + fit(trees, x[rows], y[rows])))
        ranked = [trees[i] for i in scores(Forest.parse(trees).to(x.device), x, y).argsort().tolist()]
        by_shape: dict[str, str] = {}
        for tree in itertools.takewhile(lambda _, found=by_shape: len(found) < SURVIVORS, ranked):
            if shape_of(tree) not in by_shape and not meets_a_guard(tree, x):
                by_shape[shape_of(tree)] = tree
        best = list(by_shape.values())
        progress.set_postfix_str(best[0][:50])
    return best[0]


def number(cell: str, decimal: str) -> float | None:
    """The cell's value, if it is a number with this decimal mark. The other mark, or a space, may group thousands."""
    grouping = rf"[{',' if decimal == '.' else '.'}\s']"
    whole = rf"(\d*|[1-9]\d{{0,2}}({grouping}\d{{3}})+)"
    cell = cell.replace("\N{MINUS SIGN}", "-")
    if not re.fullmatch(rf"[-+]?(?=[.,]?\d){whole}([{decimal}]\d*)?([eE][-+]?\d+)?", cell):
        return None
    value = float(re.sub(grouping, "", cell).replace(",", "."))
    return value if abs(value) <= torch.finfo(torch.float32).max else None


def is_number(cell: str) -> bool:
    return any(number(cell, mark) is not None for mark in ".,")


def read_table(path: Path) -> tuple[list[str], dict[int, list[str]]]:
    """The column names, and by line the rows below them. Titles and a row of units are skipped."""
    lines = path.read_text("utf-8-sig").splitlines(keepends=True)
    filled = [line for line in lines if line.strip()][-20:]
    # Commas come last, since beside another separator they are in the numbers.
    separator = next((mark for mark in "\t;|" if 2 * sum(mark in line for line in filled) > len(filled)), ",")
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows = {reader.line_num: cells for row in reader if any(cells := [cell.strip() for cell in row])}  # noqa: B035
    for (line, names), (start, below) in itertools.pairwise(rows.items()):
        if sum(map(is_number, below)) > 1:
            if sum(bool(name) and not is_number(name) for name in names) < 2:
                break
            above = rows.get(line - 1, [])
            if len(above) == len(names) and all(name and not is_number(name) for name in above):
                print(f"taking line {line} for units")
                names = above
            data = {line: row + [""] * (len(names) - len(row)) for line, row in rows.items() if line >= start}
            for line in (line for line, row in data.items() if any(row[len(names) :])):
                raise ValueError(f"line {line} has more cells than there are column names")
            return names, data
    raise ValueError("it needs a line of column names, then rows with at least two numbers")


def read_csv(
    path: Path, target: str | None, decimal: str | None = None
) -> tuple[list[str], torch.Tensor, torch.Tensor]:
    """The features' names, the features, and the target column."""
    header, rows = read_table(path)
    columns = [i for i in range(len(header)) if any(is_number(row[i]) for row in rows.values())]
    for name in (name for i, name in enumerate(header) if name and i not in columns):
        print(f"leaving out the column {name!r}, which has no numbers")
    names = [header[i] for i in columns]
    cells = [(f"line {line}, column {header[i]!r}", row[i]) for line, row in rows.items() for i in columns]
    if decimal is None:
        points, commas = (sum(number(cell, mark) is not None for _, cell in cells) for mark in ".,")
        decimal = "," if commas > points else "."
        for place, cell in cells if points == commas == len(cells) else ():
            if "," in cell:
                raise ValueError(f"{place}: the comma in {cell!r} could mark decimals or thousands. Give --decimal")
    values = [number(cell, decimal) for _, cell in cells]
    if None in values:
        place, cell = cells[values.index(None)]
        raise ValueError(f"{place}: {cell!r} is not a number like 1234{decimal}5 that fits float32. Mend or remove it")
    numbers = torch.tensor(values).view(len(rows), len(columns))
    lowered = [name.lower() for name in names]
    if target is not None and target.strip().lower() not in lowered:
        raise ValueError(f"there is no column {target!r}, only {', '.join(names)}")
    column = len(names) - 1 if target is None else lowered.index(target.strip().lower())
    others = [i for i in range(len(names)) if i != column]
    print(f"predicting {names[column]} from {', '.join(names[i] for i in others)}")
    return [names[i] for i in others], numbers[:, others], numbers[:, column]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("csv", nargs="?", type=Path, help="numbers, under a line of column names")
    parser.add_argument("--target", metavar="COLUMN", help="the column to predict (default: the last)")
    parser.add_argument("--decimal", choices=".,", help="the decimal mark, where the numbers leave it in doubt")
    parser.add_argument("--generations", type=int, default=4)
    parser.add_argument("--plot", type=Path, default=Path("eml_regression.png"))
    options = parser.parse_args()
    if options.generations < 1:
        parser.error("--generations must be at least 1")
    torch.manual_seed(0)
    random.seed(0)
    if options.csv:
        try:
            problems = {options.csv.name: read_csv(options.csv, options.target, options.decimal)}
        except (OSError, ValueError, csv.Error) as error:
            parser.error(f"cannot use {options.csv}: {error}")
    else:
        x, noise = 0.2 + 2.8 * torch.rand(512, 2), 0.02 * torch.randn(512)
        problems = {
            "exp(x0) - ln(x1)": (["x0", "x1"], x, x[:, 0].exp() - x[:, 1].log() + noise),
            "ln(x0)": (["x0"], x[:, :1], x[:, 0].log() + noise),
        }

    device = hw.best_device()
    figure = Figure(figsize=(5 * len(problems), 4.5), layout="constrained")
    for axes, (label, (names, x, y)) in zip(
        figure.subplots(1, len(problems), squeeze=False)[0], problems.items(), strict=True
    ):
        forest = Forest.parse(search(x.to(device), y.to(device), options.generations, label))
        symbols = {
            sympy.Symbol(f"x{j}"): sympy.Symbol(n, positive=bool(x[:, j].min() > 0) or None)
            for j, n in enumerate(names)
        }
        formula = sympy.expand_log(forest.to_sympy(guards=False)[0].subs(symbols, simultaneous=True))
        print(f"{label}: found {formula}")
        print(f"  as {forest}, with a root mean squared error of {forest.mse(x, y).sqrt().item():.3g}")
        axes.axline((0, 0), slope=1, color="0.7", linewidth=1)
        axes.scatter(y, forest(x)[0].detach(), s=8, zorder=2)
        axes.set(xlabel="observed", ylabel="predicted")
        axes.set_title(f"{label}\nfound {str(formula)[:60]}", parse_math=False)
    figure.savefig(options.plot)
    print(f"plot: {options.plot}")


if __name__ == "__main__":
    main()
