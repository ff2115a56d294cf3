"""The Forest module."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from . import program as programs
from . import terms, text
from .program import CONSTANT, MOST_DEPTH, OPERATOR

FORMAT = 1
_MOST_RANDOM_NODES = 2**27


class Forest(torch.nn.Module):
    """Trees of any mix of shapes. Every number in them is an entry of the parameter `constants`.

    Build one with `parse` or `random`. `Forest()` is empty, and takes any forest's state dict.

    >>> forest = Forest.parse(["eml(x0, 1)", "eml(1, eml(eml(1, x0), 1))"])  # exp and ln
    >>> forest(torch.tensor([[2.0]])).detach()
    tensor([[7.3891],
            [0.6931]])
    """

    program: torch.Tensor
    offsets: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.constants = torch.nn.Parameter(torch.empty(0))
        self.register_buffer("program", torch.empty(0, dtype=torch.int32))
        self.register_buffer("offsets", torch.zeros(1, dtype=torch.int32))
        self.register_buffer("format", torch.tensor(FORMAT, dtype=torch.int32))

    @classmethod
    def _of(cls, tokens: Any, lengths: Any, constants: torch.Tensor) -> "Forest":
        forest = cls()
        forest.constants = torch.nn.Parameter(constants)
        forest.program = torch.as_tensor(tokens, dtype=torch.int32)
        forest.offsets = torch.as_tensor(np.cumsum(np.append(0, lengths)), dtype=torch.int32)
        return forest.to(constants.device)

    @classmethod
    def parse(cls, trees: str | Iterable[str], *, dtype: torch.dtype | None = None) -> "Forest":
        """One tree from each string, or from each line of one string that is not blank.

        >>> print(Forest.parse("EML( x0 , 1.50 )"))
        eml(x0, 1.5)
        """
        lines = [line for line in trees.splitlines() if line.strip()] if isinstance(trees, str) else trees
        dtype = dtype or torch.get_default_dtype()
        if not dtype.is_floating_point:
            raise ValueError(f"a forest's constants need a floating-point dtype, not {dtype}")
        parsed = [text.parse(line, number, dtype) for number, line in enumerate(lines)]
        constants = torch.tensor([value for _, values in parsed for value in values], dtype=dtype)
        return cls._of(
            [token for tokens, _ in parsed for token in tokens], [len(tokens) for tokens, _ in parsed], constants
        )

    @classmethod
    def random(
        cls,
        trees: int,
        features: int,
        depth: int,
        *,
        full: bool = False,
        generator: torch.Generator | None = None,
        dtype: torch.dtype | None = None,
    ) -> "Forest":
        """Trees nested at most `depth` deep, or with `full` exactly that deep on every branch.

        Otherwise each node below the root is an operator half of the time. Half of the leaves are
        variables, and constants are drawn around 1.

        >>> len(Forest.random(100, features=2, depth=3))
        100
        """
        deepest = programs.MOST_OPERATORS.bit_length() if full else MOST_DEPTH
        if trees < 0 or not 0 <= features <= programs.MOST_VARIABLES or not 0 <= depth <= deepest:
            raise ValueError(
                f"trees and features must be 0 or more, and depth from 0 to {deepest}, "
                f"not {trees}, {features} and {depth}"
            )
        if trees * (2 ** (depth + 1) if full else 2 * depth + 1) > _MOST_RANDOM_NODES:
            raise ValueError(f"{trees} trees of depth {depth} are past the limit of {_MOST_RANDOM_NODES} nodes")

        def chances(count: int) -> np.ndarray:
            return torch.rand(count, generator=generator, device="cpu").numpy()

        levels: list[np.ndarray] = []  # which nodes are operators; each one's two children are on the next level
        for level in range(depth + 1):
            count = 2 * int(levels[-1].sum()) if levels else trees
            levels.append((chances(count) < (1 if full or not level else 0.5)) & (level < depth))
        sizes = [np.ones(len(level), dtype=np.int64) for level in levels]
        for level in reversed(range(depth)):
            sizes[level][levels[level]] += sizes[level + 1].reshape(-1, 2).sum(1)

        total, ends = int(sizes[0].sum()), np.cumsum(sizes[0]) - 1
        tokens = np.where(
            chances(total) < (0.5 if features else 0), (chances(total) * features).astype(np.int64), CONSTANT
        )
        for level in range(depth):
            ends = ends[levels[level]]
            tokens[ends] = OPERATOR
            ends = np.stack([ends - 1 - sizes[level + 1][1::2], ends - 1], 1).ravel()
        noise = torch.randn(int((tokens == CONSTANT).sum()), generator=generator, dtype=dtype, device="cpu")
        return cls._of(tokens, sizes[0], 1 + noise / 2)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """From [rows, features] to [trees, rows]."""
        return torch.ops.hwsel.eml_forest(self.program, self.offsets, self.constants, x)

    def mse(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        """Each tree's mean squared error against `y`, of shape [rows]. It never stores [trees, rows].

        >>> Forest.parse("x0").mse(torch.tensor([[1.0], [3.0]]), torch.zeros(2)).tolist()
        [5.0]
        """
        return torch.ops.hwsel.eml_forest_mse(self.program, self.offsets, self.constants, x, y)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def expressions(self) -> list[str]:
        """Each tree as text, with enough digits to parse back to the same constants."""
        programs.compiled(self.program, self.offsets)
        constants = self.constants.detach().cpu()
        numbers = (
            str(value).removesuffix(".0")
            for value in constants.to(torch.promote_types(constants.dtype, torch.float32)).numpy()
        )
        return text.fold(self.program.tolist(), numbers, "x{}".format, "eml({}, {})".format)

    def __str__(self) -> str:
        return "\n".join(self.expressions())

    def extra_repr(self) -> str:
        return f"trees={len(self)}, constants={len(self.constants)}"

    def to_sympy(self, *, guards: bool = True) -> list[Any]:
        """Each tree as a SymPy expression over the symbols x0, x1, ...

        Without `guards` it is the plain formula, for data that takes no exp past 50 and no log below 1e-12.

        >>> Forest.parse("eml(0, x1)").to_sympy()
        [1 - log(Max(1.0e-12, x1))]
        >>> Forest.parse("eml(x0, x1)").to_sympy(guards=False)
        [exp(x0) - log(x1)]
        """
        import sympy

        def eml(a: Any, b: Any) -> Any:
            if sympy.nan in (a, b):
                return sympy.nan
            # A constant meets its guard on all data or on none, so it is always guarded.
            if guards or a.is_number:
                limit = int(terms.LARGEST_EXPONENT)
                a = sympy.Min(limit, sympy.Max(-limit, a))
            if guards or b.is_number:
                b = sympy.Max(terms.SMALLEST_ARGUMENT, b)
            return sympy.exp(a) - sympy.log(b)

        programs.compiled(self.program, self.offsets)
        numbers = (sympy.Integer(int(v)) if v.is_integer() else sympy.Float(v) for v in self.constants.tolist())
        return text.fold(self.program.tolist(), numbers, lambda j: sympy.Symbol(f"x{j}"), eml)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Take the saved forest's sizes, once it has proved sound."""
        names = ("format", "program", "offsets", "constants")
        version, tokens, offsets, constants = saved = [state_dict.get(prefix + name) for name in names]
        if version is not None and int(version) != FORMAT:
            raise ValueError(f"this forest has format {int(version)}, and this torch-hwsel reads {FORMAT}: upgrade it")
        if tokens is not None and offsets is not None and constants is not None:
            programs.check_tensors(tokens, offsets, constants)
            programs.compiled(tokens, offsets).check_constants(len(constants))
            for name, value in zip(names[1:3], saved[1:3], strict=True):
                setattr(self, name, getattr(self, name).new_empty(value.shape))  # type: ignore[union-attr]
            wider = torch.promote_types(self.constants.dtype, constants.dtype)  # A float64 forest opens whole.
            if (self.constants.shape, self.constants.dtype) != (constants.shape, wider):
                # In place, since an optimizer may hold the parameter. Autograd forgets the old shape only when the
                # type changes, hence the step through another one.
                self.constants.grad = None
                other = torch.float32 if self.constants.dtype == torch.float16 else torch.float16
                self.constants.data = self.constants.new_empty(0, dtype=other)
                self.constants.data = self.constants.new_empty(constants.shape, dtype=wider)
        super()._load_from_state_dict(state_dict, prefix, *args)
