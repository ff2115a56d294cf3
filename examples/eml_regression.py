"""Find a formula for noisy data: search over EML trees, and fit each one's constants by gradient descent.

python examples/eml_regression.py                    # recovers exp(x0) - ln(x1) and ln(x0)
python examples/eml_regression.py data.csv [--target COLUMN]
"""

import argparse
import random
import re
from pathlib import Path

import pandas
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
    best: list[str] = []
    features = x.shape[1]
    for _ in (progress := trange(generations, desc=label)):
        fresh = list(dict.fromkeys(map(shape_of, Forest.random(8 * POPULATION, features, 3).expressions())))
        sprouts = [tree for depth in (0, 1, 2) for tree in Forest.random(50, features, depth).expressions()]
        children = [mutate(random.choice(best), sprouts) for _ in range(POPULATION // 2 if best else 0)]
        trees = best + children + fresh[: POPULATION - len(children)]
        rows = torch.randperm(len(x))[:SEARCH_ROWS].to(x.device)
        trees = list(dict.fromkeys(trees + fit(trees, x[rows], y[rows])))
        ranked = [trees[i] for i in scores(Forest.parse(trees).to(x.device), x, y).argsort().tolist()]
        by_shape = {shape_of(tree): tree for tree in reversed(ranked)}
        best = [tree for tree in ranked if by_shape[shape_of(tree)] == tree][:SURVIVORS]
        progress.set_postfix_str(best[0][:50])
    return best[0]


def read_csv(path: Path, target: str | None) -> tuple[list[str], torch.Tensor, torch.Tensor]:
    """The features' names, the features, and the target column."""
    header = next((line for line in path.read_text("utf-8-sig").splitlines() if line.strip()), "")
    separator = max(",;\t|", key=header.count)
    table = pandas.read_csv(
        path,
        sep=separator,
        dtype=str,
        skipinitialspace=True,
        index_col=False,
        skip_blank_lines=False,
        header=None,
    )
    table = table.apply(lambda column: column.str.strip()).replace("", None).dropna(how="all").dropna(how="all", axis=1)
    numeric = table.iloc[1:].apply(pandas.to_numeric, errors="coerce").notna().any()
    for name in table.iloc[0][~numeric] if numeric.any() else ():
        print(f"leaving out the column {name!r}, which has no numbers")
    names, table = [str(name) for name in table.iloc[0][numeric]], table.iloc[1:].loc[:, numeric]
    if len(names) < 2 or table.empty or all(LEAF.fullmatch(name) and name[0] != "x" for name in names):
        raise ValueError("it needs a first line of column names, at least two columns, and a row of data")
    numbers = torch.tensor(table.apply(pandas.to_numeric, errors="coerce").to_numpy("float32"))
    for row, column in (~numbers.isfinite()).nonzero()[:1].tolist():
        raise ValueError(
            f"line {table.index[row] + 1}, column {names[column]!r}: {table.iat[row, column]!r} is not a number. "
            "Fill or remove the row, and write numbers as in 1234.5"
        )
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
    parser.add_argument("--generations", type=int, default=4)
    parser.add_argument("--plot", type=Path, default=Path("eml_regression.png"))
    options = parser.parse_args()
    if options.generations < 1:
        parser.error("--generations must be at least 1")
    torch.manual_seed(0)
    random.seed(0)
    if options.csv:
        try:
            problems = {options.csv.name: read_csv(options.csv, options.target)}
        except pandas.errors.ParserError as error:
            parser.error(f"{options.csv} must start with its column names, and have that many on each line: {error}")
        except (OSError, ValueError) as error:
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
        formula = sympy.expand_log(forest.to_sympy()[0].subs(symbols, simultaneous=True))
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
