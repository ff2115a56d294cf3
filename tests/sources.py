"""The product's modules and kernels, found without importing them."""

import re

from .children import ROOT

MODULES = {
    ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for package in (ROOT / "torch_hwsel", ROOT / "triton_kernels" / "hwsel_kernels")
    for path in sorted(package.rglob("*.py"))
}
KERNELS = {name for path in MODULES.values() for name in re.findall(r"def (hwsel_\w+)\(", path.read_text("utf-8"))}
