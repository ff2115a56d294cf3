"""Backends that other packages register with torch: TPUs, over a fake PCI bus and VFIO folder, and unknown ones."""

import ast
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import torch_hwsel as hw
from torch_hwsel.devices.launch import masks

from ..children import environment, needs, python
from .test_discovery import pci

FAKE_BUS = """
import os, sys, torch_hwsel as hw
from torch_hwsel.devices.discovery import sysfs
for name in ("text", "names", "link", "may_open"):
    setattr(sysfs, name, lambda path, read=getattr(sysfs, name): read(os.environ["FAKE_ROOT"] + path))
"""
TRAINING = """
import torch
def train(device, wrap=lambda model: model):
    torch.manual_seed(0)
    x, model = torch.randn(16, 4).to(device), torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 1))
    model = wrap(model.to(device))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)
    for _ in range(3):
        optimizer.zero_grad()
        (torch.ops.hwsel.mul(x, x) - model(x)).square().mean().backward()
        optimizer.step()
    assert model[0].weight.device == torch.device(device)
    return model, model[0].weight.detach().cpu()
model, weight = train(device, hw.compile)
torch.testing.assert_close(weight, train("cpu")[1])
assert f"no compiler for {device.type}" in str(hw.acceleration())
"""


@pytest.fixture
def install(bare, tmp_path, monkeypatch):
    """Installs the stand-in as a package that torch loads. Returns a function that runs a script beside it."""

    def install(name):
        site = tmp_path / "site"
        (info := site / f"torch_{name}-1.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: torch_{name}\nVersion: 1")
        (info / "entry_points.txt").write_text(f"[torch.backends]\n{name} = torch_{name}:load")
        source = Path(__file__).with_name("stand_in.py").read_text()
        (site / f"torch_{name}.py").write_text(f"{source}\ndef load():\n    register({name!r})")
        monkeypatch.setenv("PYTHONPATH", str(site))
        monkeypatch.setenv("FAKE_ROOT", str(tmp_path / "root"))
        return lambda script, **variables: python("-c", FAKE_BUS + script, **variables).stdout.strip()

    return install


@pytest.fixture
def tpus(bare, tmp_path):
    """Four v5e chips, and Google's network card. Returns the VFIO folder."""
    pci(bare, "0000:00:03.0", 0x1AE0, 0x0042, kind=0x020000)
    (vfio := tmp_path / "root/dev/vfio").mkdir(parents=True)
    for chip in range(4):
        pci(bare, address := f"0000:00:0{4 + chip}.0", 0x1AE0, 0x0063, kind=0xFF0000)
        (tmp_path / "root/sys/bus/pci/devices" / address / "iommu_group").symlink_to(f"../../iommu_groups/{chip}")
        (vfio / str(chip)).symlink_to(os.devnull)  # a character device
    return vfio


@pytest.fixture
def driver(tmp_path, monkeypatch):
    (tmp_path / "torch_tpu.py").write_text("raise AssertionError('discovery must not load it')")
    monkeypatch.syspath_prepend(tmp_path)


def test_a_model_trains_on_a_tpu(tpus, install):
    script = "device = hw.best_device(min_memory='8GB', dtype='bf16', verify=True)" + TRAINING
    script += "assert hw.init_distributed(backend='gloo') == device == hw.best_device(prefer='xla')\n"
    assert install("tpu")(script + "print(device, torch.tpu.taken)", TPU_VISIBLE_DEVICES="2,3") == "tpu:0 2"


def test_the_helpers_and_the_commands_on_a_tpu(tpus, install):
    run = install("tpu")
    script = """
import torch
device = hw.init_distributed()
with hw.timer("tpu") as timing, hw.autocast(device):
    assert torch.get_autocast_dtype("tpu") is torch.bfloat16
hw.empty_cache(device)
assert timing.seconds > 0 and hw.peak_memory(device) == 512 and len(torch.tpu.waits) == 2
assert not hw.grad_scaler(device).is_enabled()
print(torch.distributed.get_backend())
"""
    assert run(script, PYTHONWARNINGS="error:experimental") == "tpu_dist"
    job = [sys.executable, "-c", "import torch; torch.ones(1, device='tpu'); print(torch.tpu.taken)"]
    script = "from torch_hwsel import cli; sys.exit(cli.main({}))"
    assert run(script.format(["run", "--prefer", "tpu:2", "--", *job])) == "2"
    for node in tpus.iterdir():
        node.unlink()
    assert "pass it to this container" in run(script.format(["doctor"]), check=False)


def test_two_claims_take_two_chips_and_release_restores_the_mask(tpus, install):
    run = install("tpu")
    script = "import torch; torch.ones(1, device=hw.best_device()); print(torch.tpu.taken, flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": environment()}
    with subprocess.Popen([sys.executable, "-c", FAKE_BUS + script], **pipes) as first:
        assert first.stdout.readline() == "0\n"
        before = "hw.best_device(); hw.release(); assert 'TPU_VISIBLE_DEVICES' not in os.environ\n"
        assert run(before + script, input="\n") == "1"
        first.communicate("\n")


def test_a_started_runtime_keeps_its_device_and_ranks_take_their_own(tpus, install):
    run = install("tpu")
    script = "import torch; torch.ones(1, device='tpu'); print(hw.best_device(), hw.device_count('tpu'))\n"
    assert run(script + "print(hw.explain(prefer='tpu:1', fallback=False).chosen)").split() == ["tpu:0", "1", "None"]
    script = "try: hw.init_distributed()\nexcept ValueError as error: print(os.environ['TPU_VISIBLE_DEVICES'], error)"
    said = run(script, RANK=1, LOCAL_RANK=1, WORLD_SIZE=2, TPU_VISIBLE_DEVICES="1,3")
    assert said.startswith("3 ") and "set_tpu_launch_env" in said


@pytest.mark.parametrize(
    ("mask", "indices"), [("", [0, 1, 2, 3]), ("2", [None, None, 0, None]), ("3, 1", [None, 1, None, 0])]
)
def test_masks_number_the_chips(mask, indices, tpus, driver, monkeypatch):
    monkeypatch.setenv("TPU_VISIBLE_DEVICES", mask)
    chips = hw.list_devices()[1:]
    assert [chip.index for chip in chips] == indices
    assert (chips[0].name, chips[0].total_memory) == ("TPU v5e", 16 << 30)
    assert masks.confined({}, [chips[2]]) == {"TPU_VISIBLE_DEVICES": "2", "HWSEL_DEVICE": "tpu"}
    assert masks.is_binding(chips[:1]) and not masks.is_binding(chips[:2])
    assert hw.Machine.from_json(hw.Machine.current().to_json()).devices[1:] == tuple(chips)


def test_each_refusal_names_its_cause(tpus, bare, tmp_path, monkeypatch):
    assert "pip install torch-tpu" in hw.explain().warnings[0]
    (tmp_path / "torch_tpu.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    assert "not the 20.0 GiB" in str(hw.explain(min_memory="20GiB"))
    assert "cannot compute in float64" in str(hw.explain(dtype="float64"))
    with pytest.raises(hw.NoDeviceError, match="only one TPU device"):
        hw.best_devices(2, fallback=False)
    monkeypatch.setenv("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    with pytest.warns(hw.HwselWarning, match="unset TORCH_DEVICE_BACKEND_AUTOLOAD"):
        assert hw.best_device().type == "cpu"
    (tpus / "0").unlink()
    (tpus / "0").touch()  # Sandboxes put a plain file there.
    (tmp_path / "root/sys/bus/pci/devices/0000:00:05.0/iommu_group").unlink()
    pci(bare, "0000:00:09.0", 0x1AE0, 0x005E, kind=0xFF0000)
    monkeypatch.setattr(os, "access", lambda path, mode: not str(path).endswith("vfio/2"))
    decision = hw.explain()
    for cause in ("no device file /dev/vfio/0", "no IOMMU group", "may not open /dev/vfio/2", "v5e and later"):
        assert cause in str(decision)
    assert decision.chosen.uuid == "tpu-0000:00:07.0"
    assert masks.confined({}, [decision.chosen])["TPU_VISIBLE_DEVICES"] == "0"


@pytest.mark.slow
def test_the_names_that_we_use_are_in_torch_tpu(tmp_path):
    """It is read and never installed: torch would load it in every process."""
    options = ("--no-deps", "--only-binary=:all:", "--retries=0", "--dest", tmp_path)
    needs(python("-m", "pip", "download", "torch-tpu", *options, check=False).returncode == 0, "torch-tpu's wheel")
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        files = {name: wheel.read(name).decode() for name in wheel.namelist() if name.endswith((".py", ".txt"))}

    def source(name):
        return next(text for path, text in files.items() if path.endswith(name))

    def functions(name):
        """Those that we may call: an internal one raises."""
        found = (node for node in ast.walk(ast.parse(source(name))) if isinstance(node, ast.FunctionDef))
        return {
            node.name
            for node in found
            if not any("annotations.internal" in ast.unparse(d) for d in node.decorator_list)
        }

    assert "[torch.backends]" in source("entry_points.txt")
    assert "is_initialized" in functions("device/_device_module.py")
    assert "set_tpu_launch_env" in functions("distributed/distributed.py")
    words = {
        "torch_tpu/_loader.py": ['_init_device("tpu")', '"tpu_dist"', "TORCH_DEVICE_BACKEND_AUTOLOAD"],
        "utils/hardware.py": ["TPU_VISIBLE_DEVICES", "/dev/vfio", '"TPU v5e"', '"TPU v6e"', '"TPU v7"', '"TPU v8t"'],
        "distributed/distributed.py": ["TORCH_TPU_SLICEBUILDER_ADDRESSES", "TORCH_TPU_TOPOLOGY"],
        "device/_device_module.py": ["torch.accelerator.synchronize", "A process uses only"],
    }
    assert not [word for name, expected in words.items() for word in expected if word not in source(name)]


def test_an_accelerator_that_we_have_never_heard_of(install):
    script = "device = hw.best_device(min_memory='2GB', dtype='bf16', verify=True)" + TRAINING
    script += """
assert device == torch.device("quux:1") == hw.resolve(" Quux:1 ") and hw.resolve("quux:2").index == 2
assert hw.available_backends()[0] is hw.Backend.EXTERNAL and hw.device_count("quux") == 3
hw.synchronize("quux:2")
assert torch.quux.waits[-1] == 2 and hw.peak_memory(device) is None
assert hw.init_distributed(prefer="quux:2").index == torch.quux.current == 2
assert "not the 9.0 GiB" in str(hw.explain(min_memory="9GiB"))
assert not hw.explain(prefer="wgpu:0", fallback=False).chosen
print(hw.Machine.current().to_json())
"""
    machine = hw.Machine.from_json(install("quux")(script))
    found = [device for device in machine.devices if device.backend is hw.Backend.EXTERNAL]
    assert [(str(d), d.name, d.total_memory, d.free_memory) for d in found] == [
        (f"quux:{index}", "Quux 9", 8 << 30, free) for index, free in enumerate((1 << 30, 7 << 30, None))
    ]
    assert masks.confined({}, found[1:2]) == {"HWSEL_DEVICE": "external:1"}


def test_it_is_listed_without_importing_torch_and_only_if_it_is_available(install):
    run = install("quux")
    script = "import json; print(json.dumps([d.device_type for d in hw.list_devices()] + ['torch' in sys.modules]))"
    *device_types, has_imported_torch = json.loads(run(script))
    assert device_types.count("quux") == 3 and not has_imported_torch
    assert run("print(hw.best_device())", STAND_IN_ABSENT=1) == "cpu"
