import getpass
import json
import os
import signal
import socket
import subprocess
import sys

import pytest

from torch_hwsel import Backend, DeviceInfo, cli
from torch_hwsel.devices import jobs

from ..children import environment, python
from .conftest import CUDA_BUILD, card
from .test_policy import CASES

HWSEL = ["-c", CUDA_BUILD + "import sys, torch_hwsel.cli; sys.exit(hw.cli.main())"]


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
    assert hwsel("select", machine=json.dumps(sample("TPU"), indent=1).encode(encoding))[:2] == (0, "xla:0\n")


def with_device(**facts):
    return {
        "format": 1,
        "torch": {"backends": ["cuda"]},
        "devices": [{"backend": "cuda", "name": "x"} | facts],
    }


@pytest.mark.parametrize(
    ("machine", "words"),
    [
        (b"", "not JSON"), (b"\xff\x00\x01", "not JSON"), (b"[" * 100000, "nested"), (b" " * 2**21, "larger"),
        ([], "must be an object"), ({}, "no 'format'"), ({"format": 2}, "upgrade"), ({"format": 1}, "no 'torch'"),
        (with_device(name=None), "devices[0] has no 'name'"), (with_device(backend="tpu9"), "unknown backend"),
        (with_device(free_memory="8GB"), "devices[0].free_memory must be a whole number"),
        (with_device(peak_flops=float("nan")), "peak_flops"), (with_device(kind=[]), "kind"),
        (with_device() | {"env": {"LOCAL_RANK": 1}}, "env.LOCAL_RANK must be text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)  # fmt: skip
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
        [sys.executable, "-m", "torch_hwsel", "list", "--machine", "-"], input=json.dumps(sample("TPU")).encode(),
        stdout=writable, stderr=subprocess.PIPE, env=environment(),
    )  # fmt: skip
    os.close(writable)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.slow
def test_run_masks_and_passes_on_the_status(nvidia):
    nvidia(card(busy=90), card(), card())
    script = 'echo "$CUDA_VISIBLE_DEVICES" "$0"; exit 7'
    done = python(*HWSEL, "run", "--count", "2", "--", "sh", "-c", script, "$(date); *", check=False)
    mask, word = done.stdout.split(" ", 1)
    assert (done.returncode, word) == (7, "$(date); *\n")
    assert [entry[:6] for entry in mask.split(",")] == ["GPU-a1", "GPU-a2"]


@pytest.mark.slow
def test_a_command_does_not_wait_on_the_claim_made_for_it(nvidia):
    nvidia(card(busy=90), card(mode=3))
    inner = CUDA_BUILD + "print(hw.best_device(wait=600))"
    assert python(*HWSEL, "run", "--", sys.executable, "-c", inner, timeout=120).stdout == "cuda:0\n"


@pytest.mark.slow
def test_run_passes_on_signals(nvidia):
    nvidia(card())
    command = [sys.executable, *HWSEL, "run", "--", "sh", "-c", "sleep 1; echo up; exec sleep 60"]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 128 + signal.SIGTERM


def test_run_failures(bare, hwsel):
    assert hwsel("run")[0] == 2
    assert hwsel("run", "--no-fallback", "--", "true")[0] == 1
    assert hwsel("run", "--", "/no/such/program")[0] == 127


def test_an_index_counts_through_the_mask_in_force():
    env = jobs.confined({"CUDA_VISIBLE_DEVICES": "4, 6"}, [DeviceInfo(Backend.ROCM, "MI300", 1)])
    assert (env["HIP_VISIBLE_DEVICES"], env["HWSEL_DEVICE"]) == (
        "6",
        "rocm",
    ) and "CUDA_VISIBLE_DEVICES" not in env
