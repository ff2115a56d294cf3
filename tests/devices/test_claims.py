"""Stickiness, claims and waiting, over the fake driver."""

import argparse
import concurrent.futures
import os
import subprocess
import sys
import threading
import warnings

import pytest
import torch

import torch_hwsel as hw
from torch_hwsel.devices import discovery

from ..children import environment, python
from .conftest import CUDA_BUILD, card

CROWD = """
import collections, multiprocessing

def job(barrier, results):
    barrier.wait()
    results.put(hw.best_device().index)
    barrier.wait()

forking = multiprocessing.get_context("fork")
hw.explain()  # the forks inherit the cards' numbering, which halves their probes
for _ in range(10):
    barrier, results = forking.Barrier(32), forking.Queue()
    jobs = [forking.Process(target=job, args=(barrier, results)) for _ in range(32)]
    [job.start() for job in jobs]
    print(sorted(collections.Counter(results.get(timeout=120) for _ in jobs).items()), flush=True)
    [job.join() for job in jobs]
"""


@pytest.mark.slow
@pytest.mark.parametrize("run", [1, 2])
def test_32_processes_land_4_a_card_10_times(run, nvidia):
    nvidia(*[card()] * 8)
    assert python("-c", CUDA_BUILD + CROWD).stdout.splitlines() == [str([(i, 4) for i in range(8)])] * 10


def claims():
    return [device.claims for device in hw.list_devices()[1:]]


@pytest.mark.slow
def test_a_killed_holder_frees_its_card_though_its_fork_lives_on(nvidia):
    nvidia(card(), card())
    script = CUDA_BUILD + "import os, sys\nd = hw.best_device()\nos.fork() or print(d, flush=True)\nsys.stdin.read()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], env=environment(), **pipes) as holder:
        assert holder.stdout.readline() == b"cuda:0\n"
        assert (claims(), str(hw.explain().chosen)) == ([1, 0], "cuda:1")
        holder.kill()
        holder.wait()
        assert (claims(), str(hw.explain().chosen)) == ([0, 0], "cuda:0")


def test_the_choice_is_sticky_until_released(nvidia):
    nvidia(card(), card(total=80, free=50, busy=90))
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda i: hw.best_device(min_memory=i), range(8))) == {torch.device("cuda:0")}
    nvidia(card(free=1, busy=99), card(total=80))
    assert hw.best_device(min_memory=1).index == hw.best_device(dtype=torch.float16).index == 0
    assert hw.best_device(min_memory="60GB").index == 1
    hw.release()
    assert hw.best_device().index == 1


def test_a_dataloader_worker_gets_its_parents_device(nvidia):
    nvidia(card(), card())
    device = hw.best_device()
    loader = torch.utils.data.DataLoader(
        [0], num_workers=1, collate_fn=lambda _: hw.best_device(dtype="half"), multiprocessing_context="fork"
    )
    assert list(loader) == [device]


def test_best_devices(nvidia):
    nvidia(card(busy=90), card(), card())
    assert [d.index for d in hw.best_devices(2)] == [1, 2]
    with pytest.raises(hw.NoDeviceError, match="4 of one backend"):
        hw.best_devices(4)


def test_wait_ends_when_a_card_frees(nvidia):
    nvidia(card(free=1), card(free=1))
    threading.Timer(1, nvidia, [card(free=1), card()]).start()
    assert hw.best_device(min_memory="2GB", wait=60).index == 1


def test_wait_takes_the_best_there_is_when_time_is_up_and_never_waits_in_vain(nvidia):
    nvidia(card(busy=90))
    assert hw.best_device(wait=0.2).index == 0
    with pytest.raises(hw.NoDeviceError, match="memory"):
        hw.best_device(min_memory="9TB", wait=float("inf"))


def test_verify_moves_on_from_a_card_that_fails(nvidia, monkeypatch):
    nvidia(card(), card())
    monkeypatch.setattr(discovery, "verify", lambda device: "ECC error" if device.index == 0 else None)
    assert "ECC error" in str(hw.explain(verify=True))
    assert hw.best_device(verify=True).index == hw.best_device().index == 1


def test_an_unusable_directory_means_a_warning_and_no_claims(nvidia, tmp_path, monkeypatch):
    nvidia(card())
    (tmp_path / "file").touch()
    monkeypatch.setenv("HWSEL_CLAIM_DIR", str(tmp_path / "file" / "claims"))
    with pytest.warns(hw.HwselWarning, match="HWSEL_CLAIM_DIR"):
        assert hw.best_device().type == "cuda"


@pytest.mark.parametrize("plant", [os.symlink, os.link, lambda _, at: os.mkfifo(at), lambda _, at: os.mkdir(at)])
def test_what_others_leave_in_a_shared_directory_harms_nothing(plant, nvidia, tmp_path):
    nvidia(card())
    hw.best_device()
    hw.release()
    (slot,) = (tmp_path / "claims").glob("*.0")
    assert slot.stat().st_mode & 0o666 == 0o666
    slot.unlink()
    (precious := tmp_path / "precious").write_text("keep")
    precious.chmod(0o600)
    plant(precious, slot)
    with warnings.catch_warnings():
        warnings.simplefilter("error", hw.HwselWarning)
        assert hw.best_device().type == "cuda"
    assert (precious.read_text(), precious.stat().st_mode & 0o777) == ("keep", 0o600)


def test_resolve(nvidia, monkeypatch, capsys):
    nvidia(card(busy=90), card())
    assert [str(hw.resolve(name)) for name in ("auto", "GPU", 0, "nvidia:1", torch.device("cpu"))] == [
        "cuda:1", "cuda:1", "cuda:0", "cuda:1", "cpu",
    ]  # fmt: skip
    monkeypatch.setenv("HWSEL_DEVICE", "cuda:0")
    assert [str(hw.resolve(name)) for name in ("auto", "gpu", "cuda:1", "cpu")] == [
        "cuda:0",
        "cuda:0",
        "cuda:1",
        "cpu",
    ]
    parser = argparse.ArgumentParser()
    parser.add_argument("--device", type=hw.resolve)
    for name, words in (
        ("cuda:7", "No device meets the request for cuda:7"),
        ("cdua", "unknown backend 'cdua'"),
    ):
        with pytest.raises(SystemExit):
            parser.parse_args(["--device", name])
        assert words in capsys.readouterr().err


def test_an_unusable_pin_is_never_a_quiet_cpu_run(bare, monkeypatch):
    monkeypatch.setenv("HWSEL_DEVICE", "cuda")
    with pytest.raises(hw.NoDeviceError, match="HWSEL_DEVICE"):
        hw.best_device()
