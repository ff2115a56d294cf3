"""`hwsel run`, over the fake driver."""

import os
import signal
import sys
import time

import pytest

from torch_hwsel import Backend, DeviceInfo, cli
from torch_hwsel.devices.launch import masks

from .conftest import CUDA_BUILD, card
from .lab import claims, people, until

HWSEL = [sys.executable, "-c", CUDA_BUILD + "import sys, torch_hwsel.cli; sys.exit(hw.cli.main())"]
COUNTS_SIGNALS = """
import os, signal, sys, time
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda number, _: os.write(1, b"<%d>" % number))
signal.signal(signal.SIGUSR1, lambda *_: sys.exit())
time.sleep(0.3)
os.write(1, b"up")
time.sleep(600)
"""


def run(lab, *command, flags=()):
    return lab.hwsel("run", *flags, "--", *command)


def test_the_mask_is_numbers_in_bus_order_and_the_status_is_passed_on(nvidia, lab):
    nvidia(card(), card(busy=90), card(), card("H100", 90, 132))
    script = 'echo "$CUDA_VISIBLE_DEVICES" "$CUDA_DEVICE_ORDER" "$0"; exit 7'
    job = run(lab, "sh", "-c", script, "$(date); *", flags=["--count=2"])
    assert (job.wait(), job.output) == (7, "0,2 PCI_BUS_ID $(date); *\n")


def test_a_mig_slice_goes_by_its_uuid(nvidia, lab):
    nvidia(card("slice", 90, 16, 10, kind="slice"))
    assert run(lab, "sh", "-c", "echo $CUDA_VISIBLE_DEVICES").says("\n").startswith("MIG-a0")


def test_failures(bare, lab):
    statuses = [lab.hwsel("run"), run(lab, "true", flags=["--no-fallback"]), run(lab, "/no/such"), run(lab, "/")]
    assert [job.wait() for job in statuses] == [2, 1, 127, 126]
    assert run(lab, "sh", "-c", "kill -TERM $$").wait() == 128 + signal.SIGTERM


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("sends", [[os.kill], [os.killpg], [os.kill, os.killpg]], ids=["process", "group", "timeout"])
def test_a_signal_arrives_once(sends, number, bare, lab):
    def in_a_terminals_foreground():
        os.open(os.ttyname(os.openpty()[1]), os.O_RDWR)
        assert os.tcgetpgrp(os.open("/dev/tty", os.O_RDONLY)) == os.getpgrp()
        return cli.main(["run", "--", sys.executable, "-S", "-c", COUNTS_SIGNALS])

    (job := lab.start(in_a_terminals_foreground)).says("up")
    for send in sends:
        send(job.pid, number)
    job.says("<")
    os.kill(job.pid, signal.SIGUSR1)  # passed on after any second one
    assert (job.wait(), job.output) == (0, f"up<{number}>")


@pytest.mark.parametrize("script", ["pass", "os.closerange(3, 1000)"])
def test_the_claim_outlives_a_killed_hwsel_run_until_the_command_ends(script, nvidia, lab):
    nvidia(card())
    job = run(lab, sys.executable, "-Suc", f"import os, time; {script}; time.sleep(0.3); print(); time.sleep(600)")
    job.says("\n")
    os.kill(job.pid, signal.SIGKILL)
    job.wait()
    assert claims() == [1]
    os.kill(people().holders[0].pid, signal.SIGKILL)
    until(lambda: claims() == [0])


def test_the_claim_lasts_as_long_as_what_the_command_leaves_running(nvidia, lab):
    nvidia(card())
    assert (run(lab, "true").wait(), claims()) == (0, [0])
    job = run(lab, "sh", "-c", "sleep 600 &")
    assert (job.wait(), claims()) == (0, [1])
    job.kill()
    until(lambda: claims() == [0])


@pytest.mark.slow
def test_runs_within_runs_make_one_claim_and_never_wait_on_it(nvidia, lab):
    nvidia(card(busy=90), card(mode=3))
    inner = CUDA_BUILD + "import time; print(hw.best_device(wait=600, idle=True), flush=True); time.sleep(600)"
    job = run(lab, *HWSEL, "run", "--wait=600", "--idle", "--", sys.executable, "-c", inner)
    until(lambda: claims() == [0, 1])
    lab.waits()
    assert (job.says("cuda:0"), claims()) == ("cuda:0\n", [0, 1])


def test_a_jobs_processes_share_out_its_cards_and_take_over_its_claims(nvidia, lab, monkeypatch):
    nvidia(card(), card())
    outer = run(lab, "sh", "-c", "echo $HWSEL_CLAIMED; sleep 600", flags=["--count=2"])
    with monkeypatch.context() as inside:
        inside.setenv("HWSEL_CLAIMED", outer.says("\n").strip())
        nvidia(card(busy=90), card(busy=90))  # with the job's own work
        workers = [lab.holds(idle=True), lab.holds(idle=True)]
    assert ([worker.output for worker in workers], claims()) == (["got 0.\n", "got 1.\n"], [1, 1])
    outer.kill(), workers[0].kill()
    time.sleep(0.1)
    until(lambda: claims() == [0, 1] and people(1).holders[0].pid == workers[1].pid)


def test_the_command_is_found_on_its_own_path(bare, lab, tmp_path, monkeypatch):
    (tmp_path / "python").write_text("#!/bin/sh\necho ours")
    (tmp_path / "python").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    assert run(lab, "python").says("\n") == "ours\n"


SELECTOR, AFFINITY = "ONEAPI_DEVICE_SELECTOR", "ZE_AFFINITY_MASK"


@pytest.mark.parametrize(
    ("backend", "env", "expected"),
    [
        ("rocm", {"CUDA_VISIBLE_DEVICES": "4, 6"}, {"HIP_VISIBLE_DEVICES": "6"}),
        ("xpu", {}, {AFFINITY: "1"}),
        ("xpu", {SELECTOR: "level_zero:3,2"}, {AFFINITY: "3", SELECTOR: "level_zero:*"}),
        ("xpu", {SELECTOR: "*:gpu;!level_zero:0", AFFINITY: "4,5,6"}, {AFFINITY: "6", SELECTOR: "level_zero:*"}),
    ],
)
def test_an_index_counts_through_the_masks_in_force(backend, env, expected):
    assert masks.confined(env, [DeviceInfo(Backend(backend), "", 1)]) == expected | {"HWSEL_DEVICE": backend}


def test_what_no_mask_can_say():
    with pytest.raises(ValueError, match="parts of devices"):
        masks.confined({SELECTOR: "level_zero:0.1"}, [DeviceInfo(Backend.XPU, "")])
