"""The pytest plugin. A test that takes `hwsel_device` runs once on each usable device.

It installs as the top-level module `hwsel_pytest`, so that loading it does not import torch.
"""

import functools
from typing import Any

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("hwsel").addoption(
        "--hwsel-device", action="append", default=[], metavar="NAMES",
        help="run hwsel_device tests only on these backends or devices, such as gpu, cpu or cuda:1",
    )  # fmt: skip


@functools.cache
def _devices(names: str) -> list[Any]:
    from torch_hwsel.devices.inventory import devices_named

    try:
        return devices_named(names)
    except (ValueError, RuntimeError) as error:
        pytest.exit(f"--hwsel-device: {error}", pytest.ExitCode.USAGE_ERROR)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "hwsel_device" in metafunc.fixturenames:
        devices = _devices(",".join(metafunc.config.getoption("hwsel_device")))
        metafunc.parametrize("hwsel_device", devices, ids=str, indirect=True)


@pytest.fixture
def hwsel_device(request: pytest.FixtureRequest) -> Any:
    """A `torch.device`: each usable one in turn."""
    return request.param.torch_device
