"""The tuner's steps on small shapes, and the rule that its costs feed."""

import contextlib
import random
import subprocess
import sys
import time

import pytest
import torch

import torch_hwsel as hw

from ..children import python

pytest.importorskip("triton")

from hwsel_kernels import matmul, tuning
from hwsel_kernels.matmul import misaligned
from hwsel_kernels.tuning import target, tiles
from torch_hwsel import tuner
from torch_hwsel.overrides import limits
from torch_hwsel.tuner import bench, gains, split_kernels, tile_costs

H200 = target.Target("sm_90", 132, "NVIDIA H200", 227 << 10, has_tma=True)


@pytest.fixture
def small(triton_device, a100, monkeypatch):
    """A bench on which each contender runs once. Those in `times` take that long, and the rest a microsecond."""

    def race(self, contenders, args, seconds=0):
        return {key: (function(*args), self.times.get(key, 1.0))[1] for key, function in contenders.items()}

    monkeypatch.setattr(bench.Bench, "race", race)
    monkeypatch.setattr(bench.Bench, "times", {}, raising=False)
    monkeypatch.setattr(tile_costs, "_sizes", lambda kind, processors: [2**19])
    monkeypatch.setattr(tile_costs, "_EXTREMES", [(32, 64, 8192)])
    monkeypatch.setattr(split_kernels, "_BLOCKS", (1, 2))
    monkeypatch.setattr(split_kernels, "_LENGTH", 64)
    monkeypatch.setattr(tiles, "CANDIDATES", {kind: own[:1] + own[-2:] for kind, own in tiles.CANDIDATES.items()})
    cases = {
        name: [case._replace(shapes=[tuple(min(n, 32) for n in s) for s in case.shapes]) for case in own]
        for name, own in gains.CASES.items()
    }
    cases["depthwise"] = [case._replace(shapes=[(1, 4, 8, 8), (4, 1, 3, 3)]) for case in cases["depthwise"]]
    cases["attention"] = [cases["attention"][0]._replace(shapes=[(1, 1, 32, 32)] * 3)]
    for name in ("group norm", "batch norm"):
        cases[name] = [case._replace(shapes=[(2, 32, 4, 4), (32,), (32,)]) for case in cases[name]]
    monkeypatch.setattr(gains, "CASES", cases)
    monkeypatch.setattr(bench.Bench, "half", torch.float16)  # the interpreter does not round to bfloat16, but truncates
    return bench.Bench(triton_device, time.time() + 600)


def test_the_fit_recovers_costs_that_predict_other_shapes():
    dice, tile, true = random.Random(0), tiles.Tile(128, 128, 64, 4, 3), (3, 1.5, 0.1, 0.2, 0, 0.05, 0.1, 2, 1.5)

    def row():
        m, n, k = (int(2 ** dice.uniform(5, 13)) for _ in "mnk")
        work = tiles.Work(1, m, n, k, 2 * (m + n) * k, may_split=True)
        terms = tiles.terms(dice.choice(list(tiles.with_splits(tile, work, 108))), work, 108)
        return terms, sum(map(float.__mul__, map(float, true), terms))

    costs = tile_costs.fit([row() for _ in range(40)])
    assert min(costs) >= 0
    for terms, expected in (row() for _ in range(100)):
        assert sum(map(float.__mul__, costs, terms)) == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize("kind", [kind for kind in tiles.CANDIDATES if kind.startswith("matmul")])
@pytest.mark.parametrize("chip", [H200, target.Target("sm_80", 108)], ids=["tuned", "not tuned"])
def test_the_rule_fills_the_card_at_any_shape(chip, kind):
    dice = random.Random(kind)
    for _ in range(100):
        m, n, k = dice.randint(8, 300), dice.randint(8, 300), dice.randint(50_000, 10**6)
        for tma in (False, True):
            tile = tuning.tile_for(chip, kind, tiles.Work(1, m, n, k, 2 * (m + n) * k, may_split=True), 2, tma)
            assert tile.tma <= tma and tile.splits * -(-m // tile.m) * -(-n // tile.n) > chip.multiprocessors / 2
        m, n, k = (dice.randint(3000, 20_000) for _ in "mnk")
        tile = tuning.tile_for(chip, kind, tiles.Work(1, m, n, k, 2 * (m + n) * k, may_split=True), 2)
        assert tile.splits == 1 and tile.m * tile.n >= 64 * 64


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("conv half channels-last", (1, 401408, 256, 64)),
        ("conv half channels-last", (1, 25088, 256, 1024)),
        ("matmul half nn", (96, 1024, 64, 1024)),
        ("matmul half activated", (1, 98304, 64, 1024)),
    ],
)
def test_work_that_is_bound_by_memory_loads_by_tma(kind, sizes):
    """On an H200, the tiles that a rule fitted to other work picked for these took 1.6 to 2 times as long."""
    count, m, n, k = sizes
    assert tuning.tile_for(H200, kind, tiles.Work(*sizes, 2 * count * (m + n) * k), 2).tma


def misaligned_choice(m, n, k, chip=H200, dtype=torch.bfloat16):
    a, b = (torch.empty(shape, dtype=dtype, device="meta") for shape in ((m, k), (k, n)))
    return misaligned.choose(chip, "matmul half nn", matmul.describe(a, b))


@pytest.mark.parametrize(
    ("sizes", "copies"),
    [((16384, 520, 2056), (False, True)), ((512, 8200, 4104), (True, False)), ((5616, 1512, 8160), (False, False))],
)
def test_of_two_misaligned_operands_the_smaller_is_copied_and_one_alone_is_not(sizes, copies):
    """On an H200, each other choice took at least 6% longer."""
    assert misaligned_choice(*sizes)[1] == copies


def test_other_matmuls_keep_the_plain_rule():
    assert misaligned_choice(4104, 4112, 4112) is None
    assert misaligned_choice(4096, 4099, 4099) is None
    assert misaligned_choice(4096, 4100, 4100, dtype=torch.float32) is None
    assert misaligned_choice(4096, 4104, 4104, target.Target("sm_80", 108)) is None


def test_a_tile_that_is_wrong_or_does_not_run_is_left_out(small, monkeypatch):
    too_new, broken, wrong = kinds = tiles.CANDIDATES["matmul half nt"]
    kinds.append(good := tiles.Tile(32, 32, 32, 4, 2))
    planned = tile_costs.planned

    def faulty(function, *args):
        (tile,), right = function.args, planned(function, *args)

        def run(*tensors):
            if tile[:5] == broken[:5]:
                raise RuntimeError("out of shared memory")
            return (right(*tensors)[0] * (1.01 if tile[:5] == wrong[:5] else 1),)

        return run

    monkeypatch.setattr(tile_costs, "planned", faulty)
    found = tile_costs.measure("matmul half nt", small, tuning.Tuning())
    assert too_new.tma and [tile for tile, _ in found.tiles["matmul half nt"]] == [good]
    assert "out of shared memory" in small.notes[0] and "wrong by 1.0e-02" in small.notes[-1]


@pytest.mark.parametrize(("torchs", "factor", "kept"), [(2.0, 1, {"loss": 2.0}), (1.05, 1, {}), (2.0, 1.01, {})])
def test_only_a_clear_gain_with_the_right_result_is_recorded(torchs, factor, kept, small, monkeypatch):
    def scaled(op, x):
        return gains._loss(op, x) * (1 if op is torch.nn.functional.cross_entropy else factor)

    gains.CASES["loss"] = [case._replace(call=scaled) for case in gains.CASES["loss"]]
    small.times["torch"] = torchs
    assert gains.measure(["loss"], small, tuning.Tuning(gains={"loss": 9.0})).gains == kept


@pytest.mark.parametrize(("launch", "rows"), [(0, 4), (500, 16)])
def test_the_limit_is_where_the_time_saved_passes_the_hosts(launch, rows, small, monkeypatch):
    def race(contenders, args, seconds=0):
        return {"ours": launch + 10 * len(args[1]), "torch": 72.5 * len(args[1])}

    monkeypatch.setattr(small, "race", race)
    assert gains.measure(["loss"], small, tuning.Tuning(limits={"loss": 9})).limits == {"loss": rows * 32}


def test_a_case_that_saves_too_little_sets_a_limit_above_its_own_size(small):
    small.times.update(ours=50, torch=100)
    assert gains.measure(["loss"], small, tuning.Tuning()).limits == {"loss": 4 * 32 * 32}


@pytest.mark.slow
def test_a_split_that_is_less_accurate_than_torch_is_not_recorded(small, monkeypatch):
    monkeypatch.setattr(tiles, "SPLIT", tiles.SPLIT[-1:])
    product = split_kernels._matmul
    monkeypatch.setattr(split_kernels, "_matmul", lambda measured, a, b: product(measured, a.half().float(), b))
    assert split_kernels.measure_split(small, tuning.Tuning()).split is None and "never used" in small.notes[-1]


@pytest.mark.slow
def test_a_whole_run_stores_a_record_that_opens(small, a100, capsys):
    small.times.update({"torch": 2.0, tiles.SPLIT[-1]: 0.5, tiles.ATTENTION[128][-1]: 0.5})
    report = tuner.tune(small.device, time.time() + 600)
    tuning.FOUND.clear()
    record, source, _ = tuning.find(a100)
    report, path = "\n".join(report), report[-1]
    assert record.split.tile == tiles.SPLIT[-1] and record.attention[128] == tiles.ATTENTION[128][-1], report
    assert record.gains == dict.fromkeys(gains.CASES, 2.0), report
    assert record.limits.keys() == limits.DEFAULT.keys(), report
    assert {kind for kind, rows in record.tiles.items() if rows} == set(tile_costs.KINDS), report
    assert str(source) in path and "conv half packed tiles" in capsys.readouterr().err


@pytest.mark.parametrize("fault", ["no time", "interrupted"])
def test_the_earlier_record_outlives_a_run_that_is_cut_short(fault, small, a100, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    tuning.save(a100, earlier := tuning.Tuning(gains={"loss": 3.0}))
    if fault == "no time":
        assert "No time was left for: float32 split; attention tiles" in tuner.tune(small.device, time.time() - 241)[-2]
    else:
        monkeypatch.setattr(split_kernels, "measure_split", lambda *args: tuning.Tuning())
        monkeypatch.setattr(split_kernels, "measure_attention", interrupt)
        with pytest.raises(KeyboardInterrupt):
            tuner.tune(small.device, time.time())
    assert tuning.of(a100) == earlier
    tuning.FOUND.clear()
    assert tuning.of(a100) == earlier


@contextlib.contextmanager
def another_job():
    work = "import torch\nx = torch.randn(8192, 8192).cuda()\nwhile True: print((x @ x)[0, 0].item(), flush=True)"
    with subprocess.Popen([sys.executable, "-c", work], stdout=subprocess.PIPE) as other:
        try:
            assert other.stdout.readline()
            yield
        finally:
            other.kill()


@pytest.mark.gpu
def test_a_card_that_is_busy_is_refused(tmp_path):
    with another_job():
        command = "-m", "torch_hwsel", "tune", "--device", "cuda:0"
        done = python(*command, check=False, timeout=30, HWSEL_CACHE_DIR=tmp_path)
    assert done.returncode == 1 and "tune needs an idle GPU" in done.stderr
    assert not (tmp_path / "tuning").exists()


@pytest.mark.gpu
def test_a_job_that_arrives_meanwhile_ends_the_run():
    clock = bench.Bench(torch.device("cuda:0"), time.time() + 60)
    with clock.ready():
        clock.end_step()
        with another_job(), pytest.raises(hw.NoDeviceError, match="became busy"):
            clock.end_step()
