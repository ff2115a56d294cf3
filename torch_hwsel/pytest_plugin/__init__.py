"""The pytest plugin. A test that takes `hwsel_device` or `hwsel_benchmark` runs once on each usable device.

It installs as the top-level module `hwsel_pytest`, so that loading it does not import torch.
"""

import functools
from collections.abc import Callable
from typing import Any

import pytest

_WARM_UP_CALLS = 3  # the first compiles, and the next ones fill the allocator's cache


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("hwsel").addoption(
        "--hwsel-device",
        action="append",
        default=[],
        metavar="NAMES",
        help="run hwsel_device tests only on these backends or devices, such as gpu, cpu or cuda:1",
    )


@functools.cache
def _devices(names: str) -> list[Any]:
    from torch_hwsel.devices.selection.inventory import devices_named

    try:
        found = devices_named(names)
    except (ValueError, RuntimeError) as error:
        pytest.exit(f"--hwsel-device: {error}", pytest.ExitCode.USAGE_ERROR)
    return [
        pytest.param(None, id=device[0], marks=pytest.mark.skip(reason=f"--hwsel-device {device[0]}: {device[1]}"))
        if isinstance(device, tuple)
        else pytest.param(device, id=str(device))
        for device in found
    ]


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "hwsel_device" in metafunc.fixturenames:
        devices = _devices(",".join(metafunc.config.getoption("hwsel_device")))
        metafunc.parametrize("hwsel_device", devices, indirect=True, scope="session")


@pytest.fixture(scope="session")
def hwsel_device(request: pytest.FixtureRequest) -> Any:
    """A `torch.device`: each usable one in turn."""
    return request.param.torch_device


class _DeviceBenchmark:
    """pytest-benchmark's fixture, with each timed call ending only when the device has finished."""

    def __init__(self, benchmark: Any, device: Any) -> None:
        from torch_hwsel.devices.selection.neutral import synchronize

        vars(self).update(_benchmark=benchmark, _device=device, _wait=functools.partial(synchronize, device))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._benchmark, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._benchmark, name, value)

    def _finishing(self, function: Callable[..., Any]) -> Callable[..., Any]:
        wait = self._wait

        def call(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            wait()
            return result

        return call

    def _begin(self) -> None:
        group = self._benchmark.group
        self._benchmark.group = f"{group} on {self._device}" if group else str(self._device)
        self.extra_info.setdefault("device", str(self._device))
        self._wait()

    def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._begin()
        call = self._finishing(function)
        for _ in range(_WARM_UP_CALLS if self.enabled else 0):
            call(*args, **kwargs)
        return self._benchmark(call, *args, **kwargs)

    def pedantic(
        self, target: Callable[..., Any], args: Any = (), kwargs: Any = None, setup: Any = None, **options: Any
    ) -> Any:
        self._begin()
        options.setdefault("warmup_rounds", _WARM_UP_CALLS)
        if options.get("teardown"):
            options["teardown"] = self._finishing(options["teardown"])
        setup = setup and self._finishing(setup)
        return self._benchmark.pedantic(self._finishing(target), args, kwargs, setup, **options)


@pytest.fixture
def hwsel_benchmark(request: pytest.FixtureRequest, hwsel_device: Any) -> Any:
    """Like `benchmark`, but it warms up, waits for `hwsel_device`, and groups the results by device."""
    pytest.importorskip("pytest_benchmark", reason="hwsel_benchmark needs pytest-benchmark")
    return _DeviceBenchmark(request.getfixturevalue("benchmark"), hwsel_device)
