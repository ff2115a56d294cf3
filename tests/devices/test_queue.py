"""The queue of waiters, over the fake driver."""

import itertools
import json
import os
import random
import shutil
import signal
import tempfile
import time

import filelock
import pytest

import torch_hwsel as hw
from torch_hwsel.devices import discovery
from torch_hwsel.devices.selection import router
from torch_hwsel.devices.sharing import leases, queue, records

from .conftest import card
from .lab import claims, people, until


def test_waiters_keep_their_order_when_the_clock_is_set_back(tmp_path, monkeypatch):
    def join(name):
        return queue.Ticket(tmp_path, records.Record(os.getpid(), name, time.time()))

    tickets, now = [join("first"), join("second")], time.time
    monkeypatch.setattr(time, "time", lambda: now() - 3600)
    tickets += [join("third"), join("fourth")]
    order = [waiter.record.program for waiter in queue.waiters(tmp_path, leases.names(tmp_path))]
    for ticket in tickets:
        ticket.release()
    assert order == ["first", "second", "third", "fourth"]


def test_idle_means_a_free_device_or_none(nvidia):
    nvidia(card(busy=90), card(free=1))
    for request in ({}, {"wait": 0.1}, {"prefer": "cuda,cpu"}):
        with pytest.raises(hw.NoDeviceError, match="not idle"):
            hw.best_device(idle=True, **request)
    assert hw.best_device(idle=True, prefer="cpu").type == "cpu"
    hw.best_device()
    with pytest.raises(hw.NoDeviceError):  # holding a busy card does not make it idle
        hw.best_device(idle=True)
    nvidia(card(busy=90), card())
    assert hw.best_device(idle=True).index == 1


def test_without_a_gpu_the_cpu_is_idle(bare):
    assert hw.best_device(idle=True).type == "cpu"


def test_waiters_of_both_kinds_are_served_in_order_and_know_their_place(nvidia, lab):
    nvidia(card())
    jobs = [lab.holds()]
    for place in range(1, 7):
        command = ["run", "--wait=600", "--", "sh", "-c", "echo got; sleep 600"]
        jobs.append(lab.hwsel(*command) if place % 2 else lab.picks(wait=600, idle=True))
        assert " device, of cuda:0: " in jobs[-1].says(f"number {place} in the queue")
    for place in range(1, 7):
        jobs[place - 1].kill()
        jobs[place].says("got")
        assert not any("got" in job.output for job in jobs[place + 1 :])


def test_a_job_that_needs_two_cards_is_not_starved(nvidia, lab):
    nvidia(card(), card())
    first, second, pair, single = lab.holds(), lab.holds(), lab.waits(2), lab.waits()
    first.kill()
    with pytest.raises(hw.NoDeviceError, match="promised to a waiter"):
        hw.best_device(idle=True)
    time.sleep(0.5)
    second.kill()
    pair.says("got 0 1.")
    assert "got" not in single.output


@pytest.mark.parametrize("choosy", [{"min_memory": "60GB"}, {"prefer": "cuda:0"}])
def test_a_later_waiter_goes_first_onto_a_card_that_no_earlier_one_could_use(choosy, nvidia, lab):
    nvidia(card(total=80), card())
    _, small, earlier, later = lab.holds(), lab.holds(), lab.waits(**choosy), lab.waits()
    small.kill()
    later.says("got 1.")
    assert "got" not in earlier.output


@pytest.mark.parametrize("visible", [True, False])
def test_a_killed_or_stopped_waiter_blocks_nobody_and_a_resumed_one_has_its_place(visible, nvidia, lab, monkeypatch):
    if not visible:  # as from another container
        monkeypatch.setattr(queue.Waiter, "is_stopped", lambda self: False)
        monkeypatch.setattr(queue, "_SILENT_SECONDS", 2.5)
    nvidia(card())
    holder, killed, stopped, third, fourth = lab.holds(), *(lab.waits() for _ in range(4))
    os.kill(stopped.pid, signal.SIGSTOP)
    killed.kill(), holder.kill()
    third.says("got 0.")
    os.kill(stopped.pid, signal.SIGCONT)
    until(lambda: [p.pid for p in people().waiting] == [stopped.pid, fourth.pid])
    third.kill()
    stopped.says("got 0.")
    assert "got" not in fourth.output


def test_a_waiter_outlasts_a_stall_on_the_lock(nvidia, lab, tmp_path, monkeypatch):
    nvidia(card())
    monkeypatch.setattr(router, "_PATIENCE", 0)
    with filelock.FileLock(tmp_path / "claims" / "lock", preserve_lock_file=True):
        waiter = lab.picks(wait=600)
        with pytest.raises(hw.NoDeviceError, match="stalled"):
            hw.best_device(idle=True)
        assert "got" not in waiter.says("stalled")
    waiter.says("got 0.")


@pytest.mark.parametrize(
    "text",
    [
        b"\xff",
        b"[" * 20000,
        b"[]",
        b"{}",
        b"null",
        *(
            json.dumps({"pid": 1, "program": "x", "since": 1.0, "request": "", "wants": []} | change).encode()
            for change in ({"pid": 10**30}, {"since": float("nan")}, {"since": 1e300}, {"wants": [1]}, {"program": 1})
        ),
    ],
    ids=itertools.count(),
)
def test_a_malformed_record_is_ignored(text, tmp_path):
    lease = leases.Lease(tmp_path / "wait.7.0", lambda: text)
    assert lease.take()
    assert queue.waiters(tmp_path, leases.names(tmp_path)) == []
    lease.release()


def test_a_record_cannot_steer_the_terminal_fill_it_or_name_another_user(tmp_path):
    fields = {"pid": 1, "program": "\x1b[2J" + "x" * 9000, "since": 1.0, "request": "\n", "wants": [], "user": 7}
    lease = leases.Lease(tmp_path / "wait.7.0", lambda: json.dumps(fields).encode())
    assert lease.take()
    (waiter,) = queue.waiters(tmp_path, leases.names(tmp_path))
    lease.release()
    assert (waiter.record.program, waiter.record.request) == (" [2J" + "x" * 76, " ")
    assert waiter.record.user == os.getuid()


def test_two_users_get_different_cards_and_queue_behind_each_other(nvidia, lab, monkeypatch, request):
    if os.getuid():
        pytest.skip("only root can become two other users")
    nvidia(card(), card())
    machine = discovery.native()
    monkeypatch.setattr(discovery, "native", lambda: machine)  # this Python may lie where they cannot start it
    request.addfinalizer(lambda: shutil.rmtree(shared))
    os.chmod(shared := tempfile.mkdtemp(dir="/tmp"), 0o1777)
    monkeypatch.setenv("HWSEL_CLAIM_DIR", shared)
    one, other = 54321, 54322
    first, second = lab.holds(user=one), lab.holds(user=other)
    assert (first.output, second.output) == ("got 0.\n", "got 1.\n")
    third, fourth = lab.waits(user=other), lab.waits(user=one)
    fourth.says("number 2 in the queue")
    assert [p.user for p in (*people().holders, *people().waiting)] == ["54321", "54322", "54321"]
    first.kill()
    third.says("got 0.")
    assert "got" not in fourth.output and people().holders[0][:2] == ("54322", third.pid)
    second.kill()
    fourth.says("got 1.")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_40_jobs_of_mixed_sizes_under_random_kills(seed, nvidia, lab, tmp_path):
    nvidia(*[card()] * 4)
    hw.explain()
    chance, jobs = random.Random(seed), []
    (tmp_path / "started").touch()

    def job(count):
        cards = hw.best_devices(count, wait=600, idle=True)
        # The test's own locks: taking one fails if another job is on that card.
        locks = [filelock.FileLock(tmp_path / f"card-{d.index}").acquire(0.02) for d in cards]
        waiting = queue.state(leases.directory(), hw.Machine(None, ())).ahead
        with open(tmp_path / "started", "a") as log:
            log.write(json.dumps([os.getpid(), [waiter.record.pid for waiter in waiting]]) + "\n")
        time.sleep(0.1)
        del locks

    blocker = lab.holds(4)
    for _ in range(40):
        count = chance.choice([1, 1, 1, 2, 2, 3, 4])
        jobs.append(lab.start(lambda count=count: job(count)))
        jobs[-1].says("in the queue")
    blocker.kill()
    killed = set()
    while alive := [each for each in jobs if each.status is None]:
        time.sleep(chance.uniform(0, 0.2))
        if len(killed) < 10:
            killed.add(victim := chance.choice(alive[:5] if len(killed) % 2 else alive))
            victim.kill()
    assert {each.status for each in jobs if each not in killed} == {0}, [each.output for each in jobs]
    assert {each.status for each in killed} <= {0, -signal.SIGKILL}
    arrival = {each.pid: place for place, each in enumerate(jobs)}
    starts = [json.loads(text) for text in (tmp_path / "started").read_text().splitlines()]
    assert len(starts) >= 30 and any(waiting for _, waiting in starts)
    assert all(arrival[other] > arrival[pid] for pid, waiting in starts for other in waiting)
    assert claims() == [0] * 4
