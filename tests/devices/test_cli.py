import datetime
import getpass
import json
import os
import re
import socket
import subprocess
import sys
import time

import pytest

from torch_hwsel import cli

from ..children import environment, python
from .conftest import card
from .lab import people, until
from .test_policy import CASES


@pytest.fixture
def hwsel(capsys, tmp_path):
    def run(*args, machine=None):
        if machine is not None:
            (tmp_path / "m.json").write_bytes(machine if isinstance(machine, bytes) else json.dumps(machine).encode())
            args += ("--machine", str(tmp_path / "m.json"))
        return cli.main(args), *capsys.readouterr()

    return run


def sample(name):
    return next(case["machine"] for case in CASES if case["name"] == name)


def test_list_select_and_doctor_replay_a_snapshot(hwsel):
    machine = sample("integrated Radeon comes first")
    assert hwsel("select", machine=machine) == (0, "cuda:1\n", "")
    status, table, _ = hwsel("list", machine=machine)
    assert status == 0 and "rocm:1  Radeon RX 7900 XTX  gfx1100  24.0 GiB" in table and "\x1b" not in table
    assert [d["index"] for d in json.loads(hwsel("list", "--json", machine=machine)[1])] == [0, 0, 1]
    assert "not gfx1036. Fix: install" in hwsel("doctor", machine=machine)[1]
    status, out, err = hwsel("select", "--min-memory", "1 TB", machine=machine)
    assert (status, out) == (1, "") and "memory" in err
    assert hwsel("select", "--prefer", "cdua", machine=machine)[0] == 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_snapshot_as_any_shell_saves_it(encoding, hwsel):
    assert hwsel("select", machine=json.dumps(sample("TPU"), indent=1).encode(encoding))[:2] == (0, "tpu:0\n")


def with_device(**facts):
    return {"format": 1, "torch": {"backends": ["cuda"]}, "devices": [{"backend": "cuda", "name": "x"} | facts]}


@pytest.mark.parametrize(
    ("machine", "words"),
    [
        (b"", "not JSON"),
        (b"\xff\x00\x01", "not JSON"),
        (b"[" * 100000, "nested"),
        (b" " * 2**21, "larger"),
        ([], "must be an object"),
        ({}, "no 'format'"),
        ({"format": 2}, "upgrade"),
        ({"format": 1}, "no 'torch'"),
        (with_device(name=None), "devices[0] has no 'name'"),
        (with_device(backend="tpu9"), "unknown backend"),
        (with_device(free_memory="8GB"), "devices[0].free_memory must be a whole number"),
        (with_device(peak_flops=float("nan")), "peak_flops"),
        (with_device(kind=[]), "kind"),
        (with_device() | {"env": {"LOCAL_RANK": 1}}, "env.LOCAL_RANK must be text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_snapshot_names_its_fault(machine, words, hwsel):
    status, out, err = hwsel("doctor", machine=machine)
    assert (status, out) == (2, "") and words in err


def test_unknown_keys_are_ignored_and_names_cannot_steer_the_terminal(hwsel):
    machine = with_device(name="\x1b[2Jcard", colour="green") | {"extra": 1}
    for command in ("list", "doctor"):
        status, out, _ = hwsel(command, machine=machine)
        assert status == 0 and "cuda:0" in out and "\x1b" not in out


def test_a_snapshot_holds_nothing_personal(nvidia, hwsel, monkeypatch):
    nvidia(card())
    monkeypatch.setenv("SECRET_TOKEN", "x")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    text = hwsel("snapshot")[1]
    assert json.loads(text)["env"] == {"CUDA_VISIBLE_DEVICES": "0"}
    assert not [name for name in (getpass.getuser(), socket.gethostname()) if len(name) > 3 and name in text]
    assert hwsel("select", machine=text.encode())[1] == "cuda:0\n"


def test_colour_only_on_a_terminal_without_no_color(hwsel, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    for value, coloured in (("", True), ("1", False)):
        monkeypatch.setenv("NO_COLOR", value)
        assert ("\x1b" in hwsel("list", machine=sample("TPU"))[1]) == coloured


@pytest.mark.slow
def test_a_closed_pipe_is_quiet():
    readable, writable = os.pipe()
    os.close(readable)
    done = subprocess.run(
        [sys.executable, "-m", "torch_hwsel", "list", "--machine", "-"],
        input=json.dumps(sample("TPU")).encode(),
        stdout=writable,
        stderr=subprocess.PIPE,
        env=environment(),
    )
    os.close(writable)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.slow
def test_a_closed_or_narrow_output():
    snapshot = json.dumps(with_device(name="Radeon\N{TRADE MARK SIGN}"))
    command = ["-m", "torch_hwsel", "list", "--machine", "-"]
    assert "Radeon?" in python(*command, input=snapshot, PYTHONIOENCODING="ascii").stdout
    closed = ["sh", "-c", '"$@" >&-', "sh", sys.executable, *command]
    done = subprocess.run(closed, input=snapshot.encode(), stderr=subprocess.PIPE, env=environment())
    assert (done.returncode, done.stderr) == (0, b"")


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert re.match(r"torch-hwsel \d+\.\d+", capsys.readouterr().out)


def test_list_shows_who_holds_uses_and_waits_and_a_snapshot_does_not(nvidia, lab, hwsel, monkeypatch):
    nvidia(card(), card(busy=90, processes=1))
    stranger = lab.start(lambda: os.execvp("sleep", ["sleep", "612.5"]))
    monkeypatch.setenv("FAKE_PID", str(stranger.pid))
    job = int(lab.hwsel("run", "--", "/bin/sh", "-c", "echo $$; sleep 600", "secret").says("\n"))
    waiter, me = lab.waits(2, min_memory="1GiB"), getpass.getuser()
    until(lambda: people().holders[0].pid == job)

    table, text = hwsel("list")[1], hwsel("list", "--json")[1]
    assert re.search(rf"cuda:0 +holds +{me} +{job} +sh +\d{{4}}-\d\d-\d\d \d\d:", table)
    assert re.search(rf"cuda:1 +uses +{me} +{stranger.pid} +sleep .* 3.0 GiB", table)
    assert re.search(rf"cuda:1 +waits #1 +{me} +{waiter.pid} .* 2 idle devices with 1.0 GiB free", table)
    _, held, used = json.loads(text)
    assert [p["pid"] for p in (*held["holders"], *held["waiting"], *used["others"])] == [job, waiter.pid, stranger.pid]
    assert abs(datetime.datetime.fromisoformat(held["holders"][0]["since"]).timestamp() - time.time()) < 600
    assert not re.search(r"secret|612\.5", table + text)
    assert not re.search(rf"{me}|pid|sleep", hwsel("snapshot")[1])

    nvidia(card(processes=1), card(busy=90))
    monkeypatch.setenv("FAKE_PID", str(job))
    assert (people().holders[0].memory, people().others) == (3 << 30, [])


def test_doctor_says_whether_the_card_is_tuned(hwsel):
    assert "cuda:0 is tuned" in hwsel("doctor", machine=with_device(arch="sm_90"))[1]
    assert "cuda:0 is not tuned" in hwsel("doctor", machine=with_device(arch="sm_80"))[1]


@pytest.mark.slow
def test_doctor_tries_triton(nvidia, hwsel):
    nvidia(card())
    status, out, _ = hwsel("doctor")
    assert status == 0 and "Triton: cannot start on cuda:0" in out  # no kernel loads on the fake driver


@pytest.mark.gpu
def test_doctor_starts_triton_on_a_real_card():
    assert re.search(r"Triton: version \S+ starts on cuda", python("-m", "torch_hwsel", "doctor").stdout)


def test_tune_refuses_a_busy_card_and_a_device_without_triton(nvidia, hwsel):
    nvidia(card(processes=1, busy=90))
    for named in ((), ("--device", " CUDA:0 ")):
        status, out, err = hwsel("tune", *named)
        assert (status, out) == (1, "") and "needs an idle GPU" in err and "cuda:0" in err
    status, _, err = hwsel("tune", "--device", "cpu")
    assert status == 2 and "nothing to tune" in err
    assert hwsel("tune", "--device", "cdua")[0] == 2
