"""Stickiness, claims and waiting, over the fake driver."""

import argparse
import concurrent.futures
import hashlib
import os
import threading
import time
import warnings

import filelock
import pytest
import torch

import torch_hwsel as hw
from torch_hwsel.devices import discovery
from torch_hwsel.devices.sharing import usage

from ..children import python
from .conftest import CUDA_BUILD, card
from .lab import claims, people, until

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
def test_32_processes_land_4_a_card_10_times(nvidia):
    nvidia(*[card()] * 8)
    assert python("-c", CUDA_BUILD + CROWD).stdout.splitlines() == [str([(i, 4) for i in range(8)])] * 10


def test_a_claim_lasts_until_the_last_fork_of_its_holder_ends(nvidia, lab):
    nvidia(card(), card())

    def picks_forks_and_exits():
        hw.best_device()
        if not os.fork():
            print(os.getpid())
            time.sleep(600)

    job = lab.start(picks_forks_and_exits)
    fork = int(job.says("\n"))
    assert job.wait() == 0 and (claims(), str(hw.explain().chosen)) == ([1, 0], "cuda:1")
    until(lambda: people().holders[0].pid == fork)
    job.kill()
    until(lambda: claims() == [0, 0])


def test_release_ends_a_claim_for_forks_too_but_a_fork_cannot_end_its_parents(nvidia, lab):
    nvidia(card())
    hw.best_device()
    lab.start(lambda: time.sleep(600))
    assert lab.start(lambda: (hw.release(), print(claims()))[1]).says("\n") == "[1]\n"
    hw.release()
    assert claims() == [0]


def test_a_daemon_that_closes_its_files_gets_its_claim_back(nvidia, lab):
    nvidia(card())
    lab.start(lambda: (hw.best_device(), os.closerange(3, 1000), print("closed"), time.sleep(600))).says("closed")
    until(lambda: claims() == [1])


def test_claims_and_the_line_come_back_after_the_directory_is_cleaned(nvidia, lab, tmp_path):
    nvidia(card())
    (tmp_path / "claims").mkdir()
    (tmp_path / "claims").chmod(0o1777)
    holder, first, second = lab.holds(), lab.waits(), lab.waits()
    (tmp_path / "claims").rename(tmp_path / "removed")
    until(lambda: (tmp_path / "claims").exists() and (tmp_path / "claims").stat().st_mode & 0o7777 == 0o1777)
    with pytest.raises(hw.NoDeviceError, match="claimed by another job"):
        hw.best_device(idle=True)
    assert [p.pid for p in (*people().holders, *people().waiting)] == [holder.pid, first.pid, second.pid]


def test_a_claim_without_a_record_still_counts(nvidia, lab, tmp_path):
    nvidia(card(), card())
    slot = tmp_path / "claims" / f"{hashlib.sha256(hw.list_devices()[1].uuid.encode()).hexdigest()[:32]}.0"
    with filelock.FileLock(slot, preserve_lock_file=True):
        assert "got 1." in lab.holds().output and people(0).holders == [usage.Process()]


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
    with pytest.warns(hw.HwselWarning, match="still busy after a wait"):
        assert hw.best_device(wait=0.2).index == 0
    with pytest.raises(hw.NoDeviceError, match="2 of one backend"):
        hw.best_devices(2, wait=float("inf"), idle=True)
    with pytest.raises(hw.NoDeviceError, match="memory"):
        hw.best_device(min_memory="9TB", wait=float("inf"))


def test_verify_moves_on_from_a_card_that_fails(nvidia, monkeypatch):
    nvidia(card(), card())
    monkeypatch.setattr(discovery, "verify", lambda device: "ECC error" if device.index == 0 else None)
    assert "ECC error" in str(hw.explain(verify=True))
    assert hw.best_device(verify=True).index == hw.best_device().index == 1


@pytest.mark.parametrize("folder", ["{}/file/claims", "~nobody_here/x"])
def test_an_unusable_directory_means_a_warning_and_no_claims(folder, nvidia, tmp_path, monkeypatch):
    nvidia(card())
    (tmp_path / "file").touch()
    monkeypatch.setenv("HWSEL_CLAIM_DIR", folder.format(tmp_path))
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
        "cuda:1",
        "cuda:1",
        "cuda:0",
        "cuda:1",
        "cpu",
    ]
    monkeypatch.setenv("HWSEL_DEVICE", "cuda:0")
    assert [str(hw.resolve(name)) for name in ("auto", "gpu", "cuda:1", "cpu")] == ["cuda:0", "cuda:0", "cuda:1", "cpu"]
    parser = argparse.ArgumentParser()
    parser.add_argument("--device", type=hw.resolve)
    for name, words in (("cuda:7", "No device meets the request for cuda:7"), ("cdua", "unknown backend 'cdua'")):
        with pytest.raises(SystemExit):
            parser.parse_args(["--device", name])
        assert words in capsys.readouterr().err


def test_an_unusable_pin_is_never_a_quiet_cpu_run(bare, monkeypatch):
    monkeypatch.setenv("HWSEL_DEVICE", "cuda")
    with pytest.raises(hw.NoDeviceError, match="HWSEL_DEVICE"):
        hw.best_device()
