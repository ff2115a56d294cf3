"""Discovery against a fake NVIDIA driver, fake sysfs trees and fake torch modules."""

import dataclasses
import os
import tempfile
import time
import types
from pathlib import Path

import pytest
import torch

import torch_hwsel as hw
from torch_hwsel import _platform
from torch_hwsel.devices import discovery
from torch_hwsel.devices.discovery import child

from ..children import python
from .conftest import ARCHS, CUDA_BUILD, card


def listed():
    return {str(d) if d.index is not None else f"hidden {d.name}": d for d in hw.list_devices()[1:]}


def test_the_driver_numbers_cards_and_load_follows_the_uuid(nvidia):
    nvidia(card("T4", 75, 40, 16), card("H100", 90, 132, 80, free=2, busy=98, processes=2))
    fast, slow = listed().values()
    assert (fast.name, fast.index, fast.free_memory, fast.utilization, fast.processes) == ("H100", 0, 2 << 30, 98, 2)
    assert (slow.name, slow.arch, slow.driver, slow.threads_per_block) == ("T4", "sm_75", "13.0", 1024)
    assert "bfloat16" in fast.dtypes and "bfloat16" not in slow.dtypes
    assert fast.peak_flops == 2 * 128 * 132 * 1.5e9
    assert hw.best_device() == torch.device("cuda:1")
    assert (hw.device_count("nvidia"), hw.available_backends()) == (2, [hw.Backend.CUDA, hw.Backend.CPU])
    assert hw.device_info(torch.device("cuda:1")).uuid == slow.uuid


@pytest.mark.parametrize(("mask", "shown"), [("1", "B"), ("1,0", "BA"), ("GPU-a1", "B"), ("0,-1,1", "A"), ("", "")])
def test_masks(mask, shown, nvidia, monkeypatch):
    nvidia(card("A"), card("B"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    devices = listed().values()
    assert len(devices) == 2
    assert "".join(d.name for d in devices if d.index is not None) == shown
    assert not hw.explain().warnings


def test_an_initialised_cuda_keeps_its_numbering_in_forks_whatever_the_mask(nvidia, monkeypatch):
    nvidia(card("A"), card("B", free=9))
    second = {"index": 0, "name": "B", "uuid": listed()["cuda:1"].uuid, "arch": "sm_80"}
    monkeypatch.setattr(discovery.cuda, "_numbered_by_torch", lambda: {"devices": [second]})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for initialised in (True, False):  # torch says False in a fork
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda answer=initialised: answer)
        assert (list(devices := listed()), devices["cuda:0"].free_memory) == (["cuda:0", "hidden A"], 9 << 30)


@pytest.mark.parametrize("variable", ["FAKE_NAME", "FAKE_PROGRAM"])
def test_a_name_that_is_not_utf8_hides_no_load(variable, nvidia, monkeypatch):
    nvidia(card(busy=90, processes=1, kind="drawing"), card())
    monkeypatch.setenv(variable, os.fsdecode(b"caf\xe9"))
    assert [(d.utilization, d.processes) for d in listed().values()] == [(90, 1), (0, 0)]
    assert hw.best_device() == torch.device("cuda:1")


@pytest.mark.parametrize(("cached", "free", "processes"), [(60, 96, 0), (20, 56, 1)])
def test_the_page_cache_in_a_gh200_is_no_load(cached, free, processes, nvidia, bare):
    nvidia(card("GH200", 90, 132, 96, free=36, kind="contained"))
    lines = (f"Node 1 {kind}(file): {cached << 19} kB" for kind in ("Active", "Inactive"))
    bare("sys/devices/system/node/node1", meminfo="\n".join(lines))
    (device,) = listed().values()
    assert (device.free_memory, device.processes) == (free << 30, processes)
    assert (hw.explain(idle=True, fallback=False).chosen is None) == bool(processes)


@pytest.mark.parametrize(("system", "name"), [("nt", "nvcuda.dll"), ("posix", "libcuda.so.1")])
def test_the_driver_has_the_name_that_its_system_gives_it(system, name, monkeypatch):
    source = Path(_platform.__file__).read_text()
    with monkeypatch.context() as patch:
        patch.setattr(os, "name", system)
        exec(source, names := {})
    assert names["CUDA_DRIVER"] == name


def test_mig_memory_belongs_to_the_slice(nvidia, monkeypatch):
    nvidia(card("small", 90, 16, 10, kind="slice"), card("large", 90, 60, 40, free=30, kind="slice"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-a1")
    devices = listed()
    assert list(devices) == ["cuda:0", "hidden small"]
    assert (devices["cuda:0"].uuid[:6], devices["cuda:0"].free_memory) == ("MIG-a1", 30 << 30)
    assert devices["cuda:0"].utilization is None


def test_unified_memory(nvidia, bare):
    nvidia(card("GB10", 121, 48, 128, kind="unified"))
    assert (listed()["cuda:0"].kind, listed()["cuda:0"].free_memory) == ("integrated", None)
    assert hw.best_device(min_memory="100MB").type == "cuda"
    bare("proc/self", cgroup="0::/")
    bare("sys/fs/cgroup", **{"memory.max": 1 << 30})
    assert hw.explain(min_memory="2GB").chosen is None


@pytest.mark.parametrize("kind", ["lost", "gone"])
def test_a_card_that_was_well_and_is_lost(kind, nvidia):
    nvidia(card(), card(busy=90))
    assert hw.explain().chosen.index == 0
    nvidia(card(kind=kind), card(busy=90))
    assert hw.explain().chosen.index == 1 and "fallen off the bus" in listed()["cuda:0"].fault


def test_an_initialised_cuda_gives_each_card_its_own_clock(nvidia, monkeypatch):
    nvidia(card(), card("slow"))
    before = [device.peak_flops for device in listed().values()]
    shared = {"major": 8, "minor": 0, "total_memory": 1, "is_integrated": 0, "max_threads_per_block": 1024}
    cards = [
        types.SimpleNamespace(name=d.name, uuid=d.uuid[4:], multi_processor_count=108, clock_rate=1500000, **shared)
        for d in listed().values()
    ]
    monkeypatch.setattr(hw._torch_private, "initialised_cuda_devices", lambda: cards)
    monkeypatch.setattr(hw._torch_private, "cuda_has_context", lambda index: False)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    assert [device.peak_flops for device in listed().values()] == before and before[0] == 3 * before[1]


@pytest.mark.slow
def test_a_frozen_program_never_starts_itself(nvidia, tmp_path):
    nvidia(card(busy=90), card())
    (program := tmp_path / "app").write_text(f"#!/bin/sh\ntouch {tmp_path}/started")
    program.chmod(0o755)
    script = f"import sys; sys.frozen, sys.executable = True, {str(program)!r}; print(hw.best_device(wait=9))"
    assert python("-c", CUDA_BUILD + script).stdout == "cuda:1\n" and not (tmp_path / "started").exists()


def test_probes_need_no_temporary_file_and_ignore_files_named_like_standard_modules(nvidia, tmp_path, monkeypatch):
    nvidia(card(free=9))
    for name in ("struct", "ctypes", "string"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("HWSEL_PROBE_TIMEOUT", "3000000000000")
    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "tempdir", "/no/such/folder")
        assert hw.explain().chosen.free_memory == 9 << 30


@pytest.mark.parametrize("how", ["", "crash", "hang"])
def test_a_probe_that_is_asked_repeatedly(how, nvidia, monkeypatch):
    monkeypatch.setenv("FAKE_NVML", how)
    monkeypatch.setenv("HWSEL_PROBE_TIMEOUT", "1" if how == "hang" else "60")
    with discovery.repeatedly():
        for busy in (10, 20):
            nvidia(card(busy=busy))
            machine = discovery.native()
            assert machine.devices[1].utilization == (None if how else busy) and bool(machine.notes) == bool(how)


@pytest.mark.parametrize(
    ("cards", "variables", "words"),
    [
        ([card()], {"FAKE_CUDA": "crash"}, "crashed (Segmentation fault) fatal in driver.c"),
        ([card()], {"FAKE_CUDA": "hang", "HWSEL_PROBE_TIMEOUT": "2"}, "hung, and was stopped after 2 s"),
        ([card()], {"FAKE_CUDA": "803"}, "driver mismatch"),
        ([card()], {"FAKE_CUDA": "crash", "FAKE_NVML": "crash"}, "crashed"),
        ([card()], {"CUDA_VISIBLE_DEVICES": "0,0"}, "repeated entry"),
        ([card()], {"FAKE_VERSION": "12040"}, "update the driver"),
        ([card("V100", 70)], {}, "CUDA 12.6"),
        ([card(mode=3, processes=1)], {}, "exclusive mode"),
        ([card(mode=2)], {}, "Prohibited"),
    ],
)
def test_a_card_that_would_fail_costs_one_warning(cards, variables, words, nvidia, monkeypatch):
    nvidia(*cards)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    start = time.monotonic()
    with pytest.warns(hw.HwselWarning) as caught:
        assert hw.best_device() == hw.best_device(min_memory=1) == torch.device("cpu")
    assert time.monotonic() - start < 40  # the fake hangs for 60
    assert len(caught) == 1 and words in str(caught[0].message)
    assert "someone" not in hw.Machine.current().to_json()


def test_chatter_does_not_reach_the_answer_or_the_terminal(nvidia, monkeypatch, capfd):
    nvidia(card())
    monkeypatch.setenv("FAKE_CUDA", "chatter")
    assert hw.best_device().type == "cuda"
    assert capfd.readouterr() == ("", "")


def test_without_nvml_the_card_is_still_used(nvidia, monkeypatch):
    nvidia(card())
    monkeypatch.setenv("FAKE_NVML", "crash")
    decision = hw.explain()
    assert (str(decision.chosen), decision.chosen.free_memory) == ("cuda:0", None)
    assert "the nvml probe crashed" in str(decision)


def test_cuda_is_refused_once_the_wgpu_bridge_is_registered(nvidia, monkeypatch):
    nvidia(card())
    monkeypatch.setattr(hw.wgpu, "_active", True)
    with pytest.raises(hw.NoDeviceError, match="registered the wgpu bridge"):
        hw.resolve("cuda")


def test_a_cpu_wheel_beside_a_card(nvidia, monkeypatch):
    nvidia(card("RTX5090", 120))
    monkeypatch.setattr(torch.version, "cuda", None)
    assert "CUDA 13 build" in hw.explain().warnings[0]
    assert not hw.Backend.CUDA.is_available()


def test_selection_leaves_no_trace_in_a_script_without_a_main_guard(nvidia, tmp_path):
    nvidia(card())
    script = tmp_path / "script.py"
    script.write_text(
        CUDA_BUILD
        + "import os, sys\nbefore, modules = dict(os.environ), set(sys.modules)\n"
        + "print(hw.best_device(), hw.explain().chosen)\n"
        + "assert os.environ == before and not {'pynvml', 'triton', 'wgpu'} & (set(sys.modules) - modules)\n"
        + "assert 'libnvidia-ml' not in open('/proc/self/maps').read()\n"
        + f"assert hw.Machine.current().torch.archs == {ARCHS}"
    )
    assert python(script).stdout == "cuda:0 cuda:0\n"


def pci(write, address, vendor, product, kind=0x030000, **more):
    write(f"sys/bus/pci/devices/{address}", vendor=hex(vendor), device=hex(product), **{"class": hex(kind)}, **more)


@pytest.fixture
def fake_torch(bare, tmp_path, monkeypatch):
    """Sets the `torch` that probes import."""

    def install(source):
        (tmp_path / "torch.py").write_text(f"from types import SimpleNamespace as N\n{source}")
        monkeypatch.syspath_prepend(tmp_path)

    return install


def test_rocm_joins_torchs_order_with_sysfs(bare, fake_torch, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.1")
    monkeypatch.setattr(child, "compiled_architectures", lambda: ("gfx1100",))
    pci(
        bare,
        "0000:03:00.0",
        0x1002,
        0x744C,
        mem_info_vram_total=24 << 30,
        mem_info_vram_used=4 << 30,
        gpu_busy_percent=7,
        pp_dpm_sclk="0: 500Mhz *\n1: 2000Mhz",
    )
    pci(bare, "0000:03:00.1", 0x1002, 0xAB30, kind=0x040300)
    pci(bare, "0000:0e:00.0", 0x1002, 0x164E, mem_info_vram_total=1 << 29, mem_info_vram_used=0)
    fake_torch("""
def card(name, arch, bus, integrated):
    return N(name=name, gcnArchName=arch, pci_domain_id=0, pci_bus_id=bus, pci_device_id=0, uuid="XX",
             is_integrated=integrated, total_memory=24 << 30, multi_processor_count=48, clock_rate=2500000,
             max_threads_per_block=1024)
cards = [card("Radeon Graphics", "gfx1036", 14, 1), card("RX 7900 XTX", "gfx1100", 3, 0)]
cuda = N(is_available=lambda: True, device_count=cards.__len__, get_device_properties=cards.__getitem__)
""")
    integrated, discrete = listed().values()
    assert (integrated.kind, integrated.free_memory) == ("integrated", None)
    assert (discrete.free_memory, discrete.utilization) == (20 << 30, 7)
    assert discrete.peak_flops == 2 * 256 * 48 * 2e9
    assert integrated.uuid != discrete.uuid
    assert hw.best_device() == hw.resolve("rocm:1") == hw.resolve("cuda") == torch.device("cuda:1")


def test_xpu(bare, fake_torch, monkeypatch):
    monkeypatch.setattr(torch.version, "xpu", "20250301")
    pci(bare, "0000:00:02.0", 0x8086, 0x7D55)
    pci(bare, "0000:03:00.0", 0x8086, 0x56A0)
    fake_torch("""
def card(name, product, fp64):
    return N(name=name, uuid=name, device_id=product, total_memory=16 << 30, gpu_subslice_count=32,
             max_work_group_size=1024, has_fp16=True, has_bfloat16_conversions=True, has_fp64=fp64)
cards = [card("Arc Graphics", 0x7D55, True), card("Arc A770", 0x56A0, False)]
def mem_get_info(index): raise RuntimeError("not supported")
xpu = N(device_count=cards.__len__, get_device_properties=cards.__getitem__, mem_get_info=mem_get_info)
""")
    assert str(hw.explain().chosen) == "xpu:1"
    assert str(hw.explain(dtype="double").chosen) == "xpu:0"


@pytest.mark.parametrize("allocates", [True, False])
def test_mps_must_really_allocate(allocates, fake_torch, monkeypatch):
    monkeypatch.setattr(discovery.mps, "sys", type("sys", (), {"platform": "darwin"}))
    monkeypatch.setattr(discovery.mps, "_answers", [])
    monkeypatch.setattr(torch.backends.mps, "is_built", lambda: True)
    fake_torch(f"""
backends = N(mps=N(is_available=lambda: True, get_name=lambda: "Apple M2"))
mps = N(recommended_max_memory=lambda: 11 << 30)
def ones(size, device):
    if not {allocates}: raise RuntimeError("MPS backend out of memory")
    return N(sum=lambda: N(item=lambda: size))
""")
    decision = hw.explain()
    assert str(decision.chosen) == ("mps:0" if allocates else "cpu")
    assert ("out of memory" in str(decision)) != allocates


def test_a_torch_probe_that_crashes_costs_its_backend_alone(nvidia, bare, fake_torch, monkeypatch):
    nvidia(card())
    monkeypatch.setattr(torch.version, "xpu", "20250301")
    pci(bare, "0000:03:00.0", 0x8086, 0xE20B)
    fake_torch("import os; os.abort()")
    decision = hw.explain()
    assert str(decision.chosen) == "cuda:0" and "crashed (Aborted)" in str(decision)


@pytest.mark.parametrize(
    ("vendor", "product", "words"), [(0x1002, 0x744C, "ROCm build"), (0x8086, 0xE20B, "XPU build")]
)
def test_a_card_that_this_torch_cannot_drive(vendor, product, words, bare):
    pci(bare, "0000:03:00.0", vendor, product)
    assert words in hw.explain().warnings[0]


@pytest.mark.parametrize("version", [1, 2])
def test_the_cpu_within_a_containers_limits(version, bare):
    bare("proc", cpuinfo="model name : Chip\nflags : fpu sse2 avx2 avx512_bf16\n\nmodel name : Other")
    if version == 2:
        bare("proc/self", cgroup="0::/pod/box")
        bare("sys/fs/cgroup/pod/box", **{"memory.max": "max", "cpu.max": "max 100000"})
        files = {
            "memory.max": 1000,
            "memory.current": 700,
            "memory.stat": "inactive_file 200",
            "cpu.max": "50000 100000",
        }
        bare("sys/fs/cgroup/pod", **files)
    else:
        bare("proc/self", cgroup="4:memory:/docker/x\n3:cpu,cpuacct:/docker/x")
        files = {"memory.limit_in_bytes": 1000, "memory.usage_in_bytes": 700, "memory.stat": "total_inactive_file 200"}
        bare("sys/fs/cgroup/memory", **files)
        bare("sys/fs/cgroup/cpu", **{"cpu.cfs_quota_us": 50000, "cpu.cfs_period_us": 100000})
    cpu = hw.device_info("cpu")
    assert (cpu.name, cpu.total_memory, cpu.free_memory, cpu.cores) == ("Chip", 1000, 500, 1)
    assert cpu.vector_instructions == ("sse2", "avx2", "avx512_bf16") and "bfloat16" in cpu.dtypes


@pytest.mark.slow
def test_verify_runs_a_real_kernel():
    cpu = hw.device_info("cpu")
    assert discovery.verify(cpu) is None
    assert "a trial kernel failed" in discovery.verify(dataclasses.replace(cpu, backend=hw.Backend.XPU, index=99))
