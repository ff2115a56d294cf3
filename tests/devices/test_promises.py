"""What `idle`, `min_memory` and a claim promise on a shared machine, and what counts as one device."""

import dataclasses
import errno
import json
import os
import time

import psutil
import pytest
import torch

import torch_hwsel as hw
from torch_hwsel import cli
from torch_hwsel.devices import discovery
from torch_hwsel.devices.discovery import child
from torch_hwsel.devices.policy import cards
from torch_hwsel.devices.policy.backend import Backend
from torch_hwsel.devices.policy.machine import DeviceInfo, Machine, TorchBuild

from ..children import needs, python
from .conftest import card
from .lab import claims, people, until


def starts(lab, *options):
    """Whether `hwsel run` starts its command, and what it prints."""
    job = lab.hwsel("run", *options, "--", "echo", "started")
    status = job.wait()
    assert status == (0 if "started" in job.output else 1), job.output
    return status == 0, job.output


@pytest.mark.parametrize(
    ("trouble", "kind", "cause"),
    [("9", "card", "Driver Not Loaded"), ("crash", "card", "crashed"), ("", "mute", "UtilizationRates failed")],
)
def test_a_card_whose_load_is_unknown_is_not_idle(trouble, kind, cause, nvidia, lab, monkeypatch):
    nvidia(card(busy=95, kind=kind))
    monkeypatch.setenv("FAKE_NVML", trouble)
    started, output = starts(lab, "--idle")
    assert not started and "not known to be idle" in output and cause in output
    assert starts(lab)[0]


def test_a_waiter_starts_once_the_load_is_known(nvidia, lab):
    nvidia(card(kind="mute"))
    waiter = lab.waits()
    nvidia(card())
    waiter.says("got 0.")


def test_devices_that_never_report_load_go_by_claims(nvidia, lab, monkeypatch):
    nvidia(card("Orin", kind="unified"))
    monkeypatch.setenv("FAKE_NVML", "9")
    lab.holds(idle=True)
    assert "claimed by another job" in starts(lab, "--idle")[1]


def test_an_amd_card_has_sensors_and_its_load_may_be_unknown(bare):
    folder = "sys/bus/pci/devices/0000:03:00.0"
    bare(folder, vendor="0x1002", device="0x744c", gpu_busy_percent="", **{"class": "0x030000"})
    bare(f"{folder}/hwmon/hwmon3", temp1_input=51000, power1_average=87_000_000, power1_cap=300_000_000)
    device = hw.list_devices()[1]
    assert (device.temperature, device.power, device.power_limit) == (51, 87, 300)
    assert "gpu_busy_percent" in device.load_error


@pytest.mark.parametrize("wait", [(), ("--wait", "600")], ids=["at once", "waiting"])
def test_idle_fails_if_its_claim_cannot_be_recorded(wait, nvidia, lab, tmp_path, monkeypatch):
    nvidia(card())
    (tmp_path / "file").touch()
    monkeypatch.setenv("HWSEL_CLAIM_DIR", str(tmp_path / "file" / "claims"))
    started, output = starts(lab, "--idle", *wait)
    assert not started and "claims cannot be recorded" in output and "Not a directory" in output
    assert starts(lab, "--idle", "--prefer", "cpu", "--no-fallback")[0]


@pytest.mark.parametrize("call", ["open", "write"])
@pytest.mark.parametrize("wait", [None, 600])
def test_a_full_disk_is_an_error_that_leaks_nothing(call, wait, nvidia, monkeypatch):
    nvidia(card())
    real, folder = getattr(os, call), os.environ["HWSEL_CLAIM_DIR"]

    def full(target, *args):
        path = os.readlink(f"/proc/self/fd/{target}") if call == "write" else str(target)
        if path.startswith(folder) and (call == "write" or args[0] & os.O_CREAT):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(target, *args)

    monkeypatch.setattr(os, call, full)
    with pytest.raises(hw.NoDeviceError, match="No space left"):
        hw.best_device(idle=True, wait=wait)
    assert not [file for file in psutil.Process().open_files() if file.path.startswith(folder)]
    assert len(os.listdir(folder)) < 5
    with pytest.warns(hw.HwselWarning, match="No space left"):
        assert hw.best_device(wait=wait).type == "cuda"


@pytest.mark.parametrize(
    ("kind", "free", "is_idle"),
    [("contained", 80, True), ("contained", 79, False), ("desktop", 78, True), ("desktop", 69, False)],
)
def test_a_process_in_another_container_shows_by_its_memory(kind, free, is_idle, nvidia):
    nvidia(card(total=80, free=free, kind=kind))
    assert (hw.explain(idle=True).chosen is not None) == is_idle


@pytest.mark.parametrize(
    ("kind", "program", "mebibytes", "is_idle"),
    [
        ("card", "python", 11 << 10, False),
        ("card", "ollama", 200, False),
        ("drawing", "isaac-sim", 11 << 10, False),
        ("drawing", "/usr/bin/python3", 400, False),
        ("shared", "nvidia-cuda-mps-server", 30, False),
        ("card", "nvidia-cuda-mps-server", 30, True),
        ("drawing", "/usr/bin/nautilus", 60, True),
        ("card", "/usr/libexec/gnome-remote-desktop-daemon", 300, True),
    ],
)
def test_a_card_on_which_anyone_computes_is_not_idle(kind, program, mebibytes, is_idle, nvidia, lab, monkeypatch):
    nvidia(card(free=29, busy=20, processes=1, kind=kind))
    monkeypatch.setenv("FAKE_PROGRAM", program), monkeypatch.setenv("FAKE_USED", str(mebibytes))
    assert starts(lab, "--idle")[0] == is_idle


def test_a_card_that_this_process_took_in_spite_of_another_is_not_idle_for_it(nvidia):
    nvidia(card(processes=1))
    assert hw.best_device().type == "cuda"
    with pytest.raises(hw.NoDeviceError, match="not idle"):
        hw.best_device(idle=True)


FIFTY = "--no-fallback", "--min-memory", "50GB"


def test_memory_is_promised_once(nvidia, lab):
    nvidia(card(total=80))
    first = lab.hwsel("run", *FIFTY, "--", "sh", "-c", "echo started; sleep 600")
    first.says("started")
    started, output = starts(lab, *FIFTY)
    assert not started and "46.6 GiB promised to other jobs" in output
    assert starts(lab, "--no-fallback", "--min-memory", "30GB")[0]
    assert people().holders[0].request == "46.6 GiB"
    second = lab.hwsel("run", *FIFTY, "--wait", "600", "--", "echo", "started")
    second.says("in the queue")
    first.kill()
    second.says("started")


@pytest.mark.parametrize("is_listed", [True, False], ids=["by its process", "in a container"])
def test_a_promise_shrinks_as_the_job_allocates(is_listed, nvidia, lab, monkeypatch):
    nvidia(card(total=80, free=78))
    holder = lab.holds(min_memory="50GiB")
    monkeypatch.setenv("FAKE_PID", str(holder.pid if is_listed else 4_000_001))
    for used, promised in ((20, 30 << 30), (50, None), (60, None)):
        nvidia(card(total=80, free=78 - used, processes=1))
        monkeypatch.setenv("FAKE_USED", str(used << 10))
        assert hw.device_info("cuda:0").promised_memory == promised


def test_a_strangers_memory_does_not_pay_off_a_promise(nvidia, lab, monkeypatch):
    nvidia(card(total=80))
    lab.holds(min_memory="50GiB")
    nvidia(card(total=80, free=60, processes=1))
    monkeypatch.setenv("FAKE_PID", str(lab.start(lambda: time.sleep(600)).pid))
    monkeypatch.setenv("FAKE_USED", str(20 << 10))
    assert hw.device_info("cuda:0").promised_memory == 50 << 30


def test_a_job_is_not_held_back_by_its_own_promise_and_may_raise_it(nvidia, lab):
    nvidia(card(total=80))
    assert hw.best_device(min_memory="50GiB") == hw.best_device(min_memory="60GiB") == torch.device("cuda:0")
    (record,) = (name for name in os.listdir(os.environ["HWSEL_CLAIM_DIR"]) if ".user" in name)
    with open(os.path.join(os.environ["HWSEL_CLAIM_DIR"], record)) as file:
        assert json.loads(file.read().splitlines()[1])["promised"] == 60 << 30


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("ecc", "2 uncorrected ECC errors since its last reset, and a row remap is pending"),
        ("remapping", "a row remap is pending"),
        ("spent", "a row remap has failed"),
        ("retiring", "a page retirement is pending"),
        ("repairing", "a repair is pending"),
        ("sram", "its SRAM has had too many"),
        ("reboot", "the driver asks for a reboot"),
        ("mended", None),
    ],
)
def test_a_card_that_needs_service_is_passed_over(kind, reason, nvidia):
    nvidia(card("fast", sms=132, kind=kind), card("other"))
    decision = hw.explain()
    assert decision.chosen.name == ("other" if reason else "fast")
    assert f"needs service: {reason}" in str(decision) if reason else "service" not in str(decision)
    assert hw.explain(machine=Machine.from_json(Machine.current().to_json())) == decision


@pytest.fixture
def slices(nvidia, monkeypatch):
    nvidia(*[card("1g", 90, 16, 10, kind="slice")] * 3)
    monkeypatch.setenv("FAKE_ONE_SLICE", "1")
    # So that the mask is put back after the test, whatever selection does to it.
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ""), monkeypatch.delenv("CUDA_VISIBLE_DEVICES")


def sees_a_slice(lab, **request):
    """A job that says which slice its torch device is."""

    def job():
        device = hw.best_device(**request)
        print(f"got {device} {hw.device_info(device).uuid[:6]}.")
        time.sleep(600)

    return lab.start(job).says(".").strip()


def test_mig_slices_are_shared_out_although_cuda_shows_one(slices, lab):
    by_run = lab.hwsel("run", "--idle", "--", "sh", "-c", "echo $CUDA_VISIBLE_DEVICES; sleep 600").says("\n")
    assert by_run.startswith("MIG-a0")
    assert [sees_a_slice(lab, idle=True) for _ in range(2)] == ["got cuda:0 MIG-a1.", "got cuda:0 MIG-a2."]
    assert not starts(lab, "--idle")[0] and claims() == [1, 1, 1]


def test_ranks_and_jobs_keep_to_the_slices_that_their_mask_lists(slices, lab, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-a0,MIG-a2")
    assert "MIG-a0" in (mask := lab.hwsel("run", "--count", "2", "--", "printenv", "CUDA_VISIBLE_DEVICES").says("\n"))
    assert "MIG-a2" in mask and "MIG-a1" not in mask
    monkeypatch.setenv("WORLD_SIZE", "2"), monkeypatch.setenv("LOCAL_RANK", "1")
    assert sees_a_slice(lab) == "got cuda:0 MIG-a2."


def test_a_slice_that_torch_cannot_reach_is_not_offered_to_it(slices, lab, capsys, monkeypatch):
    lab.holds()
    assert hw.device_count("cuda") == 1 and cli.main(["select", "--idle"]) == 1
    with pytest.raises(hw.NoDeviceError):
        hw.best_devices(2, fallback=False)
    hw.best_device()
    assert os.environ["CUDA_VISIBLE_DEVICES"].startswith("MIG-a1")
    hw.release()
    assert "CUDA_VISIBLE_DEVICES" not in os.environ
    # Once the driver has read the mask, a new one would change nothing.
    script = "import ctypes, torch_hwsel as hw; ctypes.CDLL('libcuda.so.1').cuInit(0); print(*hw.list_devices()[:4])"
    assert python("-c", script).stdout == "cpu cuda:0 cuda:hidden cuda:hidden\n"


def adapter(index, name="A100", **facts):
    ids = {"uuid": f"wgpu-10de-20b0-{index}", "vendor": "nvidia", "kind": "discrete"}
    return {"index": index, "name": name, "arch": "Vulkan"} | ids | facts


def test_a_card_that_two_backends_reach_is_one_device(nvidia, lab, capsys, monkeypatch):
    pytest.importorskip("wgpu")
    nvidia(card(busy=90, processes=1))
    monkeypatch.setattr(discovery.wgpu, "_adapters", lambda: [adapter(0)])
    cli.main(["list"])
    table = capsys.readouterr().out
    assert [line.split()[-1] for line in table.splitlines()[2:5]] == ["busy"] * 3 and table.count(" uses ") == 1
    assert hw.explain(prefer="wgpu", fallback=False, idle=True).chosen is None

    nvidia(card())
    lab.hwsel("run", "--prefer", "wgpu", "--", "sh", "-c", "echo started; sleep 600").says("started")
    assert claims() == [1, 1, 1] and not starts(lab, "--idle")[0]


@pytest.mark.parametrize(
    ("adapters", "loads"),
    [
        ([{"name": "A100", "uuid": "GPU-1"}, {"name": "A100", "uuid": "GPU-0"}], [0, 90]),
        ([{"name": "a100"}, {"name": "A100"}], [90, 0]),
        ([{"name": "Tesla (NVK)"}, {"name": "Tesla (NVK)"}], [90, 0]),
        ([{"name": "A100"}], [None]),
        ([{"name": "Radeon", "vendor": "amd"}, {"name": "A100", "kind": "software"}], [None, None]),
    ],
    ids=["by uuid", "by name", "by vendor", "ambiguous", "other cards"],
)
def test_which_card_an_adapter_is(adapters, loads):
    natives = [DeviceInfo(Backend.CUDA, "A100", i, f"GPU-{i}", "nvidia", utilization=90 - 90 * i) for i in range(2)]
    rows = [dataclasses.replace(DeviceInfo(Backend.WGPU, "", i, vendor="nvidia"), **f) for i, f in enumerate(adapters)]
    merged = cards.merged(Machine(TorchBuild(), (*natives, *rows)))
    assert [device.utilization for device in merged.devices[2:]] == loads and cards.merged(merged) == merged


def test_vulkans_uuids_tell_identical_cards_apart(monkeypatch):
    answers = {
        "adapters": [adapter(0), adapter(1)],
        "vulkan": {"wgpu-10de-20b0-0": {"uuid": "b"}, "wgpu-10de-20b0-1": {"uuid": "a"}},
    }
    monkeypatch.setattr(child, "Probe", lambda name, **options: type("", (), {"answer": lambda: answers[name]}))
    assert [facts["uuid"] for facts in discovery.wgpu._adapters.__wrapped__()] == ["GPU-b", "GPU-a"]


@pytest.mark.slow
def test_vulkan_gives_an_adapters_uuid_and_memory():
    pytest.importorskip("wgpu")
    listed = [device for device in hw.list_devices() if device.backend is Backend.VULKAN and device.uuid]
    needs(listed, "a Vulkan adapter")
    assert all(int(facts["uuid"].replace("-", ""), 16) for facts in discovery.wgpu._from_vulkan().values())
    for device in listed:
        assert 1 << 28 <= device.total_memory < 1 << 42 and 0 <= (device.free_memory or 0) <= device.total_memory
        assert not hw.explain(prefer=device, fallback=False, min_memory=device.total_memory + 1).chosen


def test_without_a_claim_nothing_is_held_and_the_choice_still_sticks(nvidia, lab):
    nvidia(card(), card())
    job = lab.holds(claim=False, min_memory="30GB", wait=5)
    assert "got 0." in job.output and claims() == [0, 0] and not people().waiting
    assert hw.best_device(claim=False).index == 0
    lab.holds()
    until(lambda: claims() == [1, 0])
    assert hw.best_device(claim=False).index == hw.best_device(claim=False, dtype="half").index == 0


def test_a_name_that_only_torch_knows_passes_through(bare, monkeypatch):
    monkeypatch.setenv("HWSEL_DEVICE", "cpu")
    for name in ("meta", " Meta ", torch.device("meta")):
        assert hw.resolve(name) == torch.device("meta")
    assert hw.resolve("hpu: 1") == torch.device("hpu:1") and hw.resolve(None) == torch.device("cpu")
    for name in ("npu:0", "cuda:-1", "cuda:99999", "meta,cpu"):
        with pytest.raises(hw.UnknownBackendError):
            hw.resolve(name)


@pytest.mark.slow
def test_a_device_of_another_package_passes_through_once_that_is_loaded():
    script = (
        "import torch, torch_hwsel as hw; torch.utils.rename_privateuse1_backend('npu'); print(hw.resolve('npu:0'))"
    )
    assert python("-c", script).stdout == "npu:0\n"
