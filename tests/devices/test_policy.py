"""Decisions on made-up machines."""

import cProfile
import dataclasses
import json
import pstats
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_hwsel as hw
from torch_hwsel import Backend, DeviceInfo, Machine
from torch_hwsel.devices import policy
from torch_hwsel.devices.policy import request
from torch_hwsel.devices.policy.machine import TorchBuild

CASES = json.loads(Path(__file__).with_name("machines.json").read_text())
CPU = DeviceInfo(Backend.CPU, "CPU", total_memory=64 << 30, free_memory=48 << 30)


def gpu(index, backend=Backend.CUDA, **facts):
    return DeviceInfo(backend, **{"name": f"card {index}", "index": index, "arch": "sm_80"} | facts)


def explain(*devices, archs=("sm_80",), backends=tuple(Backend)[2:-1] + (Backend.CUDA,), env=None, **asked):
    machine = Machine(TorchBuild("2.11", backends, "13.0", archs), (CPU, *devices), env or {})
    return hw.explain(machine=machine, **asked)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_sample_machines(case):
    machine = Machine.from_json(json.dumps(case["machine"]))
    decision, expect = hw.explain(machine=machine, **case["request"]), case["expect"]
    assert (decision.chosen and str(decision.chosen)) == expect["chosen"]
    assert bool(decision.warnings) == expect["warns"]
    assert all(word.lower() in str(decision).lower() for word in expect["mentions"])
    assert Machine.from_json(machine.to_json()) == machine


@pytest.mark.parametrize(
    ("code", "arch", "runs"),
    [
        ("sm_80", "sm_89", True),
        ("sm_86", "sm_80", False),
        ("sm_80", "sm_90", False),
        ("compute_80", "sm_120", True),
        ("compute_90", "sm_89", False),
        ("sm_90a", "sm_90", True),
        ("sm_100a", "sm_103", False),
        ("compute_90a", "sm_100", False),
        ("sm_100f", "sm_103", True),
        ("sm_80", "sm_87", False),
        ("sm_87", "sm_87", True),
        ("sm_87", "sm_89", False),
    ],
)
def test_which_code_runs_on_which_chip(code, arch, runs):
    assert str(explain(gpu(0, arch=arch), archs=(code,)).chosen) == ("cuda:0" if runs else "cpu")


@pytest.mark.parametrize(("code", "runs"), [("gfx90a", True), ("gfx90a:xnack-", True), ("gfx90a:xnack+", False)])
def test_amd_feature_suffixes(code, runs):
    decision = explain(gpu(0, Backend.ROCM, arch="gfx90a:sramecc+:xnack-"), archs=(code,), backends=(Backend.ROCM,))
    assert str(decision.chosen) == ("rocm:0" if runs else "cpu")


@pytest.mark.parametrize(
    ("mask", "warns"),
    [
        ("", False),
        ("-1", False),
        ("none", False),
        ("NoDevFiles", False),
        ("GPU-1a", False),
        ("cuda:0", True),
        ("[0]", True),
        ('"0"', True),
        ("all", True),
    ],
)
def test_a_mistyped_mask_warns_and_a_deliberate_one_does_not(mask, warns):
    assert bool(explain(gpu(None), env={"CUDA_VISIBLE_DEVICES": mask}).warnings) == warns


@pytest.mark.parametrize("native", [gpu(None, vendor="nvidia"), gpu(0, vendor="nvidia", free_memory=1)])
def test_vulkan_is_no_way_round_a_hidden_or_full_card(native):
    adapter = gpu(0, Backend.VULKAN, name="other name", vendor="nvidia")
    assert explain(native, adapter, min_memory="1GB").chosen == CPU
    assert explain(native, adapter, prefer="vulkan").chosen == adapter


def test_a_software_adapter_must_be_named_by_index():
    soft = gpu(0, Backend.WGPU, kind="software")
    assert explain(soft, env={"HWSEL_DEVICE": "wgpu:0"}).chosen == soft
    assert "HWSEL_DEVICE=wgpu:0" in str(refused := explain(soft, env={"HWSEL_DEVICE": "wgpu"}))
    assert refused.chosen is None


@pytest.mark.parametrize(
    ("env", "chosen"),
    [
        ({"OMPI_COMM_WORLD_LOCAL_RANK": "1", "OMPI_COMM_WORLD_SIZE": "4"}, 1),
        ({"MPI_LOCALRANKID": "5", "PMI_SIZE": "8"}, 2),
        ({"LOCAL_RANK": "0", "WORLD_SIZE": "2", "SLURM_LOCALID": "1", "SLURM_NTASKS": "2"}, 0),
        ({"LOCAL_RANK": "0", "WORLD_SIZE": "1"}, 1),
    ],
)
def test_ranks(env, chosen):
    assert explain(gpu(0, claims=3), gpu(1), gpu(2), gpu(3, kind="integrated"), env=env).chosen.index == chosen


def test_a_rank_whose_card_is_full_does_not_take_a_neighbours():
    cards, env = (gpu(0, free_memory=1), gpu(1)), {"WORLD_SIZE": "2"}
    assert explain(*cards, env=env | {"LOCAL_RANK": "0"}, min_memory="1g").chosen is None
    assert explain(*cards, env=env | {"LOCAL_RANK": "1"}, min_memory="1g").chosen.index == 1


def several(*devices, count=2, **asked):
    machine = Machine(TorchBuild("2.11", (Backend.CUDA,)), (CPU, *devices))
    decision = policy.decide(machine, request.parse(count=count, **asked))
    return [device.index for device in decision._devices], bool(decision.warnings)


def test_several_cards_match_where_they_can():
    a100, t4, h100 = ({"name": name, "peak_flops": speed} for name, speed in (("A100", 2), ("T4", 1), ("H100", 3)))
    assert several(gpu(0, **a100), gpu(1, **t4), gpu(2, **a100)) == ([0, 2], False)
    assert several(gpu(0, **t4), gpu(1, **h100), gpu(2, **t4)) == ([0, 2], False)
    assert several(gpu(0, **a100), gpu(1, **t4), gpu(2, **a100, claims=1)) == ([0, 1], True)
    assert several(gpu(0, **a100), gpu(1, **t4), gpu(2, **a100), prefer="cuda:0,cuda:1") == ([0, 1], False)


@pytest.mark.parametrize(
    ("arch", "driver", "said", "unsaid"),
    [
        ("sm_70", "13.0", "CUDA 12.6 build of torch 2.14", "CUDA 13"),
        ("sm_80", "12.4", "torch 2.14", "Jet"),
        ("sm_80", "11.8", "update the driver", "CUDA 11 build"),
        ("sm_120", "12.8", "update the driver", "12.6"),
        ("sm_35", "11.4", "wgpu", "build"),
        ("sm_87", "12.6", "CUDA 13.2", "wgpu"),
    ],
)
def test_advice_names_a_torch_that_exists(arch, driver, said, unsaid):
    (warning,) = explain(gpu(0, arch=arch, driver=driver), archs=("sm_80", "sm_120")).warnings
    assert said in warning.partition("Fix:")[2] and unsaid not in warning.partition("Fix:")[2]


@pytest.mark.parametrize(("second", "warns"), [("1", True), ("0", False), ("", False), ("-1", False)])
def test_two_rocm_masks(second, warns):
    env = {"ROCR_VISIBLE_DEVICES": "1", "HIP_VISIBLE_DEVICES": second}
    assert bool(explain(gpu(None, Backend.ROCM), env=env).warnings) == warns


@pytest.mark.parametrize("backend", [Backend.CUDA, Backend.WGPU])
def test_the_work_of_a_decision_grows_in_step_with_the_devices(backend):
    def calls(count):
        with cProfile.Profile() as profile:
            explain(*(gpu(i, backend) for i in range(count)), env={"LOCAL_RANK": "0", "WORLD_SIZE": "2"})
        return pstats.Stats(profile).total_calls

    assert calls(400) < 11 * calls(40)


def test_prefer_in_its_forms():
    for prefer in (["mps", "cuda:1"], "mps, CUDA:1", 1, torch.device("cuda:1"), gpu(1), ("gpu:1", "auto")):
        decision = explain(gpu(0), gpu(1), prefer=prefer)
        assert (str(decision.chosen), decision.warnings) == ("cuda:1", ())
    assert not explain(gpu(0, fault="broken"), prefer=Backend.CPU).warnings
    assert str(explain(gpu(0), prefer="cpu", env={"HWSEL_DEVICE": "cuda"}).chosen) == "cuda:0"
    assert str(explain(gpu(0), prefer="cpu", env={"HWSEL_DEVICE": " Auto"}).chosen) == "cpu"


def test_the_explanation_says_why_a_usable_device_lost():
    assert "cuda:0 (card 0): usable, but cuda:1 has less load" in str(explain(gpu(0, utilization=30), gpu(1)))


@pytest.mark.parametrize("pin", ["cdua", "cuda:x", "cuda:-1", "cuda:", "x" * 2000])
def test_a_misspelt_pin_is_an_error(pin):
    with pytest.raises(hw.UnknownBackendError, match="HWSEL_DEVICE"):
        explain(env={"HWSEL_DEVICE": pin})


@pytest.mark.parametrize(
    ("typed", "size"),
    [
        ("8GB", 8 * 10**9),
        ("8 GiB", 8 << 30),
        ("1.5g", 15 * 10**8),
        ("512MiB", 512 << 20),
        (" 1,5 gb ", 15 * 10**8),
        ("1e9", 10**9),
        (2e9, 2 * 10**9),
        ("100 bytes", 100),
        ("2Gi", 2 << 30),
    ],
)
def test_memory_as_typed(typed, size):
    assert request.parse_bytes(typed) == size


@pytest.mark.parametrize(
    ("asked", "words"),
    [({"min_memory": bad}, "memory size") for bad in ("lots", -1, float("nan"), True, "8 PB", "")]
    + [({"min_memory": "1,024MB"}, "decimals or thousands"), ({"dtype": "float31"}, "float31"), ({"wait": -1}, "wait")],
)
def test_bad_requests(asked, words):
    with pytest.raises(ValueError, match=words):
        explain(**asked)


def test_every_name_and_alias():
    names = {
        "cuda": "nvidia oxicuda",
        "rocm": "hip amd",
        "tpu": "xla",
        "xpu": "levelzero level_zero level-zero intel",
        "mps": "metal apple",
        "external": "",
        "vulkan": "",
        "wgpu": "webgpu",
        "cpu": "scirs",
    }
    assert list(map(str, Backend)) == list(names)
    for name, aliases in names.items():
        assert {Backend.parse(f" {alias.upper()} ") for alias in [name, *aliases.split()]} == {Backend(name)}


FACTS = st.fixed_dictionaries(
    {
        "backend": st.sampled_from([Backend.CUDA, Backend.CUDA, Backend.XPU, Backend.MPS, Backend.WGPU]),
        "arch": st.sampled_from(["sm_80", "sm_86", "sm_70"]),
        "driver": st.sampled_from([None, "13.0", "12.4"]),
        "kind": st.sampled_from(["discrete", "discrete", "integrated", "software"]),
        "free_memory": st.sampled_from([None, 1 << 30, 30 << 30]),
        "fault": st.sampled_from([None, None, "broken"]),
        "claims": st.integers(0, 1),
        "exclusive": st.booleans(),
        "peak_flops": st.sampled_from([None, 1e13]),
    }
)
ENVS = st.sampled_from([{}, {"LOCAL_RANK": "1", "WORLD_SIZE": "2"}, {"HWSEL_DEVICE": "gpu"}])


@settings(max_examples=300)
@given(st.lists(FACTS, max_size=6), st.sets(st.integers(0, 5), max_size=2), ENVS, st.booleans(), st.randoms())
def test_the_choice_is_usable_and_ignores_list_order(facts, hidden, env, demanding, random):
    devices = [dataclasses.replace(gpu(i, **f), index=None if i in hidden else i) for i, f in enumerate(facts)]
    asked = {"env": env, "backends": (Backend.CUDA, Backend.MPS, Backend.WGPU)}
    asked |= {"min_memory": "8GB", "dtype": torch.float64} if demanding else {}
    decision = explain(*devices, **asked)
    random.shuffle(devices)
    assert explain(*devices, **asked) == decision
    chosen = decision.chosen
    assert chosen or env
    if chosen and chosen != CPU:
        assert chosen.index is not None and not chosen.fault and chosen.kind != "software"
        assert chosen.backend in asked["backends"] and not (chosen.exclusive and chosen.claims)
        assert chosen.backend is not Backend.CUDA or (chosen.arch != "sm_70" and chosen.driver != "12.4")
        assert not demanding or (chosen.backend is Backend.CUDA and chosen.free_memory != 1 << 30)
