"""Run torch's whole OpInfo database on wgpu in float32, and compare each result with the CPU's.

    python -m tests.wgpu.survey [--shard I/N] [--update] [NAME ...]

Prints a line for each op, then the counts. Exits with 1 if a verdict is not the one in verdicts.json.
`--update` stores the verdicts that it finds, but never "wrong".
"""

import argparse
import collections
import json
import os
import sys
import warnings
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map

import torch_hwsel as hw

from ..ops.twins import move

VERDICTS = Path(__file__).with_name("verdicts.json")
# Their values are random or uninitialised by definition, so only shapes and dtypes are compared.
UNPREDICTABLE = (
    "empty", "new_empty", "rand", "normal", "uniform", "bernoulli", "multinomial", "cauchy", "exponential",
    "geometric", "log_normal", "nn.functional.dropout", "nn.functional.alpha_dropout", "nn.functional.rrelu",
    "nn.functional.feature_alpha_dropout", "nn.functional.fractional_max_pool", "resize",
)  # fmt: skip
# Their factors are fixed only up to sign, and start from random vectors.
UNPREDICTABLE += ("svd_lowrank", "pca_lowrank")


def on(device, sample):
    def place(value):
        if isinstance(value, torch.Tensor):
            return move(value.detach(), device) if value.layout == torch.strided else value.to(device)
        return device if isinstance(value, str | torch.device) and str(value) == "cpu" else value

    return tree_map(place, ([sample.input, *sample.args], sample.kwargs))


def compare(info, sample, actual, expected):
    random = info.name.startswith(UNPREDICTABLE) or sample.kwargs.get("dropout_p")
    random = random or (info.name.endswith("multi_head_attention_forward") and sample.kwargs["training"])  # dropout
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs, f"{ours} is not {theirs}"
        elif random:
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        else:
            ours, theirs = (
                t.cpu().to(torch.complex64) if t.dtype == torch.complex32 else t.cpu() for t in (ours, theirs)
            )
            inexact = theirs.is_floating_point() or theirs.is_complex()
            tolerance = 1e-2 if theirs.itemsize == 2 else 1e-4
            # A sum's error follows its terms, so the largest finite result sets the absolute part.
            scale = theirs.abs().nan_to_num(0, 0, 0).max().item() if inexact and theirs.numel() else 0
            bounds = {"rtol": tolerance, "atol": tolerance * max(1, min(scale, 1e3) / 10)} if inexact else {}
            torch.testing.assert_close(ours, theirs, equal_nan=True, **bounds)


def survey(info, device):
    """One of native, fallback, refused with its error's class, wrong or untested, and the reason."""
    before, ran, refusal = hw.wgpu.fallback_counts(), 0, None
    torch.manual_seed(0)
    try:
        samples = (
            list(info.sample_inputs("cpu", torch.float32)) if torch.float32 in info.supported_dtypes("cpu") else []
        )
    except Exception as error:
        return "untested", str(error)
    for sample in samples:
        try:
            args, kwargs = on(device, sample)  # first, since some ops change their inputs
        except Exception as error:
            refusal = error
            continue
        try:
            expected = info(sample.input, *sample.args, **sample.kwargs)
        except Exception:
            continue
        try:
            actual = info(*args, **kwargs)
            torch.wgpu.synchronize(device)
        except Exception as error:
            refusal = error
            continue
        try:
            compare(info, sample, actual, expected)
        except AssertionError as error:
            return "wrong", f"{error} {sample.summary()}"
        ran += 1
    fallen = [name for name, count in hw.wgpu.fallback_counts().items() if count != before.get(name)]
    if refusal:
        return f"refused with {type(refusal).__name__}", str(refusal)
    return (
        ("untested", "no float32 samples on the CPU")
        if not ran
        else ("fallback" if fallen else "native", " ".join(fallen))
    )


def is_expected(verdict, stored, same_torch):
    """Another torch has other ops and decompositions, so there an op need only keep running, and be right."""
    return verdict == stored or (not same_torch and verdict in ("native", "fallback", "untested"))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--shard", default="0/1")
    parser.add_argument("--update", action="store_true")
    options = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # importing the database would initialise CUDA, which rules wgpu out
    from torch.testing._internal.common_methods_invocations import op_db

    first, step = map(int, options.shard.split("/"))
    device, counts = hw.resolve("wgpu:0"), collections.Counter()
    warnings.simplefilter("ignore")
    stored, version, surprises = json.loads(VERDICTS.read_text()), ".".join(torch.__version__.split(".")[:2]), {}
    for info in op_db[first::step]:
        if not options.names or info.name in options.names:
            verdict, reason = survey(info, device)
            counts[verdict.split()[0]] += 1
            print(verdict, info.full_name, " ".join(reason.split())[:400], flush=True)
            if not is_expected(verdict, stored["ops"].get(info.full_name), stored["torch"] == version):
                surprises[info.full_name] = verdict
    for name, verdict in surprises.items():
        print(f"{name} is {verdict}, not {stored['ops'].get(name, 'listed')}")
    print(", ".join(f"{count} {verdict}" for verdict, count in sorted(counts.items())))
    if options.update and stored["torch"] != version:
        parser.error(f"the stored verdicts are for torch {stored['torch']}")
    if options.update and not counts["wrong"]:
        stored["ops"] = json.loads(VERDICTS.read_text())["ops"] | surprises  # as other shards have left it
        VERDICTS.write_text(json.dumps(stored, indent=0, sort_keys=True) + "\n")
        return 0
    return 1 if surprises or not counts else 0


if __name__ == "__main__":
    sys.exit(main())
