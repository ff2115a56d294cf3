"""The product's modules and kernels, from the checkout or from wherever the package is installed."""

import importlib.util
import re
from pathlib import Path

MODULES = {
    ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for package in (Path(importlib.util.find_spec(name).origin).parent for name in ("torch_hwsel", "hwsel_kernels"))
    for path in sorted(package.rglob("*.py"))
}
KERNELS = {
    name for path in MODULES.values() for name in re.findall(r"triton.jit\ndef (hwsel_\w+)\(", path.read_text("utf-8"))
}
