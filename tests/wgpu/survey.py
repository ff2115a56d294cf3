"""Run torch's whole OpInfo database on wgpu, and compare each result and each error with the CPU's.

    python -m tests.wgpu.survey [--shard I/N] [--trials T,T] [--most N] [--update] [NAME ...]

Prints a line for each op and trial, then the counts. Exits with 1 if a verdict is not the one in verdicts.json.
`--update` stores the verdicts that it finds, but never "wrong".
"""

import argparse
import collections
import json
import os
import re
import sys
import warnings
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map

import torch_hwsel as hw

VERDICTS = Path(__file__).with_name("verdicts.json")
TRIALS = ("float32", "int64", "bool", "float16", "complex64", "gradients", "errors")
TOLERANCES = dict.fromkeys((torch.float16, torch.bfloat16, torch.complex32), 1e-2)
FINE = ("native", "fallback", "raises", "untested")
# Their values are random or uninitialised by definition, so only shapes and dtypes are compared.
UNPREDICTABLE = (
    "empty",
    "new_empty",
    "rand",
    "normal",
    "uniform",
    "bernoulli",
    "multinomial",
    "cauchy",
    "exponential",
    "geometric",
    "log_normal",
    "nn.functional.dropout",
    "nn.functional.alpha_dropout",
    "nn.functional.rrelu",
    "nn.functional.feature_alpha_dropout",
    "nn.functional.fractional_max_pool",
    "resize",
)
# Their factors are fixed only up to sign, and start from random vectors.
UNPREDICTABLE += ("svd_lowrank", "pca_lowrank")
# Among equal values they may give any one's index.
FREE_TIES = ("topk", "kthvalue", "median", "nanmedian", "sort", "argsort")
# From half inputs, their saved statistics are float32, as on CUDA.
WIDER_STATISTICS = ("native_batch_norm", "_native_batch_norm_legit", "_batch_norm_with_update", "native_layer_norm")
WIDER = {"float16": (torch.float16, torch.float32), "gradients": (torch.float32, torch.float64)}
# Where the CPU refuses an input that overlaps the output, the bridge reads it first.
OVERLAP = re.compile("some elements of the input tensor and the written-to tensor")


def on(device, sample):
    """A copy of the arguments, whose tensors keep their strides and go on sharing their storages."""
    storages = {}

    def place(value):
        if not isinstance(value, torch.Tensor):
            return device if isinstance(value, str | torch.device) and str(value) == "cpu" else value
        if value.layout != torch.strided:
            return value.to(device)
        storage = value.untyped_storage()
        if (key := (storage._cdata, value.dtype)) not in storages:
            storages[key] = torch.empty(0, dtype=value.dtype).set_(storage).to(device, copy=True)
        moved = storages[key].as_strided(value.shape, value.stride(), value.storage_offset())
        return (moved.conj() if value.is_conj() else moved).detach().requires_grad_(value.requires_grad)

    return tree_map(place, ([sample.input, *sample.args], sample.kwargs))


def is_random(info, sample):
    dropout = info.name.endswith("multi_head_attention_forward") and sample.kwargs["training"]
    return info.name.startswith(UNPREDICTABLE) or sample.kwargs.get("dropout_p") or dropout


def compare(ours, theirs, random=False):
    if not isinstance(theirs, torch.Tensor):
        assert ours == theirs, f"{ours} is not {theirs}"
    elif random:
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    else:
        tolerance = TOLERANCES.get(theirs.dtype, 1e-4)
        ours, theirs = (t.to(torch.complex64) if t.dtype == torch.complex32 else t for t in (ours, theirs))
        inexact = theirs.is_floating_point() or theirs.is_complex()
        # A sum's error follows its terms, so the largest finite result sets the absolute part.
        scale = theirs.abs().nan_to_num(0, 0, 0).max().item() if inexact and theirs.numel() else 0
        bounds = {"rtol": tolerance, "atol": tolerance * max(1, min(scale, 1e3) / 10)} if inexact else {}
        torch.testing.assert_close(ours, theirs, equal_nan=True, **bounds)


def results(info, sample, device, gradients):
    args, kwargs = on(device, sample)
    leaves = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor) and t.requires_grad]
    found = info(*args, **kwargs)
    found = (found, found) if info.name == "argsort" else found
    if info.name in FREE_TIES and isinstance(found, tuple):  # each index must lead to its value
        dim = kwargs.get("dim", [*args[1 + (info.name in FREE_TIES[:2]) :], -1][0])
        indices = found[1] if found[1].dim() == args[0].dim() else found[1].unsqueeze(dim)
        found = [found[0]] * (info.name != "argsort") + [args[0].gather(dim, indices)]
    if info.name in WIDER_STATISTICS:
        found = [t if t.dtype == torch.uint8 else t.to(found[0].dtype) for t in found]
    if gradients:
        outputs = [t for t in tree_leaves(sample.output_process_fn_grad(found)) if getattr(t, "requires_grad", False)]
        slopes = [torch.arange(t.numel()).cos().view(t.shape).to(device, t.dtype) for t in outputs]
        found = torch.autograd.grad(outputs, leaves, slopes, materialize_grads=True)
    found = [t.cpu() if isinstance(t, torch.Tensor) else t for t in tree_leaves(found)]
    if not any(isinstance(t, torch.Tensor) and t.numel() for t in found):  # nothing was read, which would show a fault
        hw.synchronize(device)
    return found


def is_as_accurate(info, sample, trial, place, ours, theirs):
    """Where the CPU's own rounding shows, whether our error against the next wider dtype is within twice its."""
    narrow, wide = WIDER[trial]
    if (ours.dtype, ours.shape) != (narrow, theirs.shape):
        return False
    widened = sample.transform(
        lambda t: t.detach().to(wide).requires_grad_(t.requires_grad) if getattr(t, "dtype", 0) == narrow else t
    )
    exact = results(info, widened, torch.device("cpu"), trial == "gradients")[place]
    return (ours - exact).norm() <= 2 * (theirs - exact).norm()


def spread(samples, most):
    return samples[:: -(-len(samples) // most)] if most and samples else samples


def survey(info, trial, device, most):
    """One of native, fallback, refused with its error's class, wrong or untested, and the reason."""
    before, ran, refusal = hw.wgpu.fallback_counts(), 0, None
    gradients = trial == "gradients"
    dtype = torch.float32 if gradients else getattr(torch, trial)
    if dtype not in (info.supported_backward_dtypes if gradients else info.supported_dtypes)("cpu"):
        return "untested", f"no {trial} samples on the CPU"
    try:
        samples = list(info.sample_inputs_func(info, "cpu", dtype, gradients))  # `sample_inputs` walks the stack
    except Exception as error:
        return "untested", str(error)
    for number, sample in enumerate(spread(samples, most)):
        try:
            expected = results(info, sample, torch.device("cpu"), gradients)
        except Exception:
            continue
        try:
            runs = [results(info, sample, device, gradients) for _ in range(1 if number % 3 else 2)]  # a replay
        except Exception as error:
            refusal = error
            continue
        try:
            for actual in runs:
                assert len(actual) == len(expected)
                for place, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
                    try:
                        compare(ours, theirs, is_random(info, sample))
                    except AssertionError:
                        if trial not in WIDER or not is_as_accurate(info, sample, trial, place, ours, theirs):
                            raise
        except AssertionError as error:
            return "wrong", f"{error} {sample.summary()}"
        ran += 1
    fallen = [name for name, count in hw.wgpu.fallback_counts().items() if count != before.get(name)]
    if refusal:
        return f"refused with {type(refusal).__name__}", str(refusal)
    return ("fallback" if fallen else "native", " ".join(fallen)) if ran else ("untested", "no sample ran on the CPU")


def error_of(info, sample, device):
    try:
        args, kwargs = on(device, sample)
        info(*args, **kwargs)
        hw.synchronize(device)
    except Exception as error:
        return error
    return None


def survey_errors(info, device):
    """Each input that the CPU refuses must raise here too, by the next synchronize."""
    cases = [case.sample_input for case in info.error_inputs_func(info, "cpu")] if info.error_inputs_func else []
    refused = [(sample, error) for sample in cases if (error := error_of(info, sample, torch.device("cpu")))]
    accepted = [e for sample, e in refused if not error_of(info, sample, device) and not OVERLAP.search(str(e))]
    if accepted:
        return "wrong", "no error, where the CPU says: " + " | ".join(dict.fromkeys(str(e)[:130] for e in accepted))
    return ("raises", f"{len(refused)} errors") if refused else ("untested", "no error inputs")


def is_expected(verdict, stored, exactly):
    """Another torch has other ops and decompositions, so there an op need only keep running, and be right."""
    return verdict == stored or (not exactly and verdict in FINE)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--shard", default="0/1")
    parser.add_argument("--trials", default=",".join(TRIALS))
    parser.add_argument("--most", type=int, help="samples of an op, in each trial but float32")
    parser.add_argument("--update", action="store_true")
    options = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # importing the database would initialise CUDA, which rules wgpu out
    from torch.testing._internal.common_methods_invocations import op_db

    first, step = map(int, options.shard.split("/"))
    device, counts = hw.resolve("wgpu:0"), collections.defaultdict(collections.Counter)
    warnings.simplefilter("ignore")
    stored, version, surprises = json.loads(VERDICTS.read_text()), ".".join(torch.__version__.split(".")[:2]), {}
    for info in op_db[first::step]:
        for trial in options.trials.split(",") if not options.names or info.name in options.names else ():
            torch.manual_seed(0)
            most = None if trial == "float32" else options.most
            verdict, reason = survey_errors(info, device) if trial == "errors" else survey(info, trial, device, most)
            counts[trial][verdict.split()[0]] += 1
            # Every float32 verdict is stored, and of the others only the refusals.
            key = info.full_name if trial == "float32" else f"{info.full_name} ({trial})"
            print(verdict, key, " ".join(reason.split())[:500], flush=True)
            if not is_expected(verdict, stored["ops"].get(key), trial == "float32" and stored["torch"] == version):
                surprises[key] = verdict
    for name, verdict in surprises.items():
        print(f"{name} is {verdict}, not {stored['ops'].get(name, 'listed')}")
    for trial, tally in counts.items():
        print(f"{trial}:", ", ".join(f"{count} {verdict}" for verdict, count in sorted(tally.items())))
    if options.update and stored["torch"] != version:
        parser.error(f"the stored verdicts are for torch {stored['torch']}")
    if options.update and "wrong" not in surprises.values():
        stored["ops"] = json.loads(VERDICTS.read_text())["ops"] | surprises  # as other shards have left it
        VERDICTS.write_text(json.dumps(stored, indent=0, sort_keys=True) + "\n")
        return 0
    return 1 if surprises or not counts else 0


if __name__ == "__main__":
    sys.exit(main())
