"""The stored record: what is kept, what is ignored, and what the ops and accelerate() make of it."""

import collections
import dataclasses
import json
import os
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import torch_hwsel as hw
from torch_hwsel._dispatch import toolchain
from torch_hwsel.overrides import cards, limits, norm, override, switch

triton = pytest.importorskip("triton")

from hwsel_kernels import tuning  # noqa: E402
from hwsel_kernels.tuning import target, tiles  # noqa: E402

TILE = tiles.CANDIDATES["matmul half nt"][-2]
RECORD = tuning.Tuning(
    {"matmul half nt": [tiles.Timed(TILE, (1.0,) * tiles.TERMS)]},
    tuning.Split(tiles.SPLIT[-1], 2.0, 4.0, 9e4, 1e6, 1e-7),
    {64: tiles.ATTENTION[64][0]},
    {"layer norm": 1.5},
    {"layer norm": 4096},
)
CPU = torch.device("cpu")


def reopened():
    """What a new process would find, and its warnings."""
    tuning.FOUND.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = [toolchain.tuning_of(CPU).tuning for _ in range(2)]
    assert {w.category for w in caught} <= {hw.HwselWarning}
    return found[0], [str(w.message) for w in caught]


def test_it_comes_back_whole_and_only_for_its_card(a100, cache):
    assert reopened() == (tuning.Tuning(), [])
    assert tuning.save(a100, RECORD).parent.parent == cache / "tuning"
    assert reopened() == (RECORD, [])
    for other in ({"name": "NVIDIA A30"}, {"multiprocessors": 14}):
        assert tuning.find(dataclasses.replace(a100, **other)) == (tuning.Tuning(), None, None)


@pytest.mark.parametrize("library", [torch, triton], ids=["torch", "triton"])
def test_another_version_finds_it_stale_and_leaves_it_alone(library, a100, monkeypatch):
    tuning.save(a100, RECORD)
    with monkeypatch.context() as patch:
        patch.setattr(library, "__version__", "99.0")
        found, (warning,) = reopened()
        assert found == tuning.Tuning() and "stale" in warning and "hwsel tune" in warning
        tuning.save(a100, tuning.Tuning())
    assert reopened() == (RECORD, [])


def changed(*path_and_value):
    def change(text):
        *path, last, value = path_and_value
        inner = record = json.loads(text)
        for key in path:
            inner = inner[key]
        inner[last] = value
        return json.dumps(record).encode()

    return change


DAMAGE = {
    "empty": lambda text: b"",
    "cut": lambda text: text[:-9],
    "binary": lambda text: b"\xff\xfe\xfd" * 9,
    "a list": lambda text: b"[]",
    "nested": lambda text: b"[" * 10**5,
    "huge": lambda text: b" " * 2**21 + text,
    "a later format": changed("format", 2),
    "another card's": changed("card", "NVIDIA T4"),
    "an unknown tile": changed("tiles", "matmul half nt", 0, 0, 0, 48),
    "a tile with TMA": changed("split", "tile", tiles.SPLIT[0]),
    "an unknown kind": changed("tiles", "matmul fp4", [[TILE, [1] * tiles.TERMS]]),
    "too few costs": changed("tiles", "matmul half nt", 0, 1, [1]),
    "NaN": changed("split", "step", float("nan")),
    "a huge integer": changed("split", "step", 10**400),
    "no bandwidth": changed("split", "bandwidth", 0),
    "a gross truncation": changed("split", "truncation", 0.01),
    "text for a gain": changed("gains", "loss", "2x"),
    "text for a limit": changed("limits", "loss", "2k"),
    "no tiles": changed("tiles", None),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_one_is_ignored_with_one_warning(damage, a100):
    file = tuning.save(a100, RECORD)
    file.write_bytes(DAMAGE[damage](file.read_bytes()))
    found, (warning,) = reopened()
    assert found == tuning.Tuning() and str(file) in warning


def test_an_interrupted_write_keeps_the_earlier_one(a100, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    file = tuning.save(a100, RECORD)
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        tuning.save(a100, tuning.Tuning())
    assert reopened() == (RECORD, []) and list(file.parent.iterdir()) == [file]


def test_hopper_has_a_table_that_a_record_overrules():
    h200, h20 = (target.Target("sm_90", 132, f"NVIDIA {name}", 227 << 10, True) for name in ("H200", "H20"))
    table = tuning.of(h200)
    assert table.tiles.keys() == tiles.CANDIDATES.keys() and table.split and len(table.gains) == 8
    assert all(any(not tile.tma for tile, _ in rows) for rows in table.tiles.values())
    assert tuning.of(h20) == tuning.Tuning()
    tuning.save(h200, RECORD)
    tuning.FOUND.clear()
    assert tuning.of(h200) == RECORD


def test_a_record_of_the_last_release_opens_whole():
    stored = json.loads((Path(__file__).parent.parent / "released" / "tuning-1.json").read_bytes())
    h200 = target.Target("sm_90", 132, "NVIDIA H200", 227 << 10, True)
    file = tuning.path(h200)
    file.parent.mkdir(parents=True)
    file.write_text(json.dumps(stored | {"torch": str(torch.__version__), "triton": triton.__version__}))
    found = tuning.find(h200)
    assert (found.source, found.complaint) == (file, None)
    again = json.loads(tuning.save(h200, found.tuning).read_bytes())
    assert all(again[key] == stored[key] for key in ("format", "card", "tiles", "split", "attention", "gains"))


def test_the_ops_and_accelerate_follow_it(triton_device, a100, monkeypatch):
    from hwsel_kernels.matmul import portable

    tuning.save(a100, RECORD)
    used, plan, x = [], portable.plan, torch.randn(2, 8, 64, device=triton_device)
    monkeypatch.setattr(portable, "plan", lambda *args: (used.append(args[4]), plan(*args))[1])
    torch.ops.hwsel.linear(x.half(), x[0].half())
    assert used == [TILE]

    monkeypatch.setattr(switch, "_backends", lambda: [triton_device.type.upper()])
    monkeypatch.setitem(switch._TABLES, "norm", norm.OVERRIDES[:4])
    monkeypatch.setattr(override, "COUNTS", collections.defaultdict(override.COUNTS.default_factory))
    monkeypatch.setitem(limits.DEFAULT, "group norm", 1)
    with hw.accelerate(only="norm"):
        F.layer_norm(x, [64]), F.layer_norm(x.repeat(4, 1, 1), [64]), F.group_norm(x, 2)
    layer, group = (hw.acceleration().ops[f"native_{kind}_norm"] for kind in ("layer", "group"))
    assert (layer.taken, layer.reasons, group.reasons) == (1, {override.TOO_SMALL: 1}, {override.UNMEASURED: 1})


@pytest.mark.parametrize(
    ("record", "advice"), [(None, 1), (tuning.Tuning(), 0), (RECORD, 0)], ids=["none", "no gain", "gain"]
)
@pytest.mark.parametrize("cuda_is_up", [False, True])
def test_a_card_that_gains_nothing_gets_no_overrides(cuda_is_up, record, advice, a100, monkeypatch):
    if record:
        tuning.save(a100, record)
    fakes = {"is_initialized": cuda_is_up, "device_count": 2, "current_device": 0, "get_device_name": "A100"}
    for name in fakes:
        monkeypatch.setattr(torch.cuda, name, lambda *index, name=name: fakes[name])
    for module, name, value in ((torch.version, "cuda", "13.0"), (cards, "_gains", {}), (cards, "_advised", set())):
        monkeypatch.setattr(module, name, value)
    installed = []
    monkeypatch.setattr(override.Override, "install", lambda library, backend: installed.append(library))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            with hw.accelerate():
                fakes["is_initialized"] = True
                cards.gains(1)  # as a first call does
                assert (switch._library in installed) == (record is RECORD)
    assert ["hwsel tune --device cuda:" in str(w.message) for w in caught] == [True] * advice
