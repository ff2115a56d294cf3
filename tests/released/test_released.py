"""Programs written against a release keep working, and what it stored opens whole.

The files here were written by the release itself. Add to them, and never change them.
"""

import json
import pickle
from pathlib import Path

import pytest
import torch

import torch_hwsel as hw

from . import api

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "api.json").read_text())


def serves(released, current):
    """Whether every call that fits the `released` parameters means the same to the `current` ones."""
    positional = [p for p in released if p.startswith("positional")]
    added = set(current) - set(released)
    optional = all("=" in p or p.startswith("var_") for p in added)
    return current[: len(positional)] == positional and set(released) <= set(current) and optional


def test_every_released_name_takes_its_released_arguments():
    current = api.describe()
    assert not [name for name, old in RELEASED.items() if name not in current or not serves(old, current[name])]


@pytest.mark.parametrize(
    ("current", "verdict"),
    [("a b=1 c=2", True), ("a b=2", False), ("a c=2 b=1", False), ("a", False), ("a b=1 c", False)],
)
def test_what_counts_as_a_break(current, verdict):
    assert serves(*([f"positional {p}" for p in names.split()] for names in ("a b=1", current))) == verdict


@pytest.fixture
def machine():
    return hw.Machine.from_json((HERE / "machine-1.json").read_bytes())


def test_snapshot_format_1(machine):
    stored, again = json.loads((HERE / "machine-1.json").read_text()), json.loads(machine.to_json())
    assert [str(device) for device in machine.devices] == ["cpu", "cuda:1", "cuda:hidden", "rocm:0"]
    for old, new in zip(stored.pop("devices"), again["devices"], strict=True):
        assert old.items() <= new.items()
    del stored["format"]
    assert stored.items() <= again.items()


def test_pickles(machine):
    stored = pickle.loads((HERE / "objects.pickle").read_bytes())
    assert stored["machine"] == machine and stored["machine"].to_json() == machine.to_json()
    assert stored["decision"].chosen == machine.devices[1] and "Chose cuda:1 (A100)" in str(stored["decision"])
    assert isinstance(stored["error"], hw.NoDeviceError)
    calls = [hw.best_device, hw.list_devices, hw.init_distributed, hw.fast_fp32, hw.kernel_for]
    assert stored["calls"] == [*calls, hw.wgpu.fallback_counts]
    assert pickle.loads(pickle.dumps(machine)) == machine


def test_pickles_from_before_the_devices_were_split_into_folders(machine):
    stored = pickle.loads((HERE / "objects-2.pickle").read_bytes())
    assert stored["calls"] == [hw.best_device, hw.list_devices, hw.init_distributed, hw.synchronize, hw.accelerate]
    assert stored["decision"] == hw.explain(machine=machine) and isinstance(stored["error"], hw.UnknownBackendError)
    assert not hasattr(hw, "router")


def test_facts_in_a_checkpoint_open_with_weights_only(machine):
    with torch.serialization.safe_globals([hw.Backend, hw.DeviceInfo]):
        assert torch.load(HERE / "facts.pt") == {"backend": hw.Backend.CUDA, "device": machine.devices[1]}


def test_whole_modules_and_their_state_dicts():
    stored = torch.load(HERE / "modules.pt", weights_only=False)
    rebuilt = torch.nn.Sequential(
        hw.nn.Conv2d(1, 2, 2, padding="same", activation="relu"),
        torch.nn.Flatten(),
        hw.nn.Linear(18, 2, activation="tanh"),
        hw.eml.Forest(),
    )
    rebuilt.load_state_dict(stored["state"])
    with torch.no_grad():
        for model in (stored["model"], rebuilt):
            torch.testing.assert_close(model(stored["x"]), stored["y"])
    assert repr(stored["model"]) == repr(rebuilt)


def test_forest_format_1():
    forest = hw.eml.Forest()
    forest.load_state_dict(torch.load(HERE / "forest-1.pt"))
    assert forest.expressions() == ["eml(x0, 1.5)", "x1", "eml(eml(0.1, x2), -3)"]
    assert forest.constants.tolist() == [1.5, 0.1, -3]
