"""The time that `hwsel list` takes, and the memory that `hwsel run` holds: on a fake driver, and on a real one."""

import shutil
import statistics
import subprocess
import sys
import time

import psutil
import pytest
import torch

import torch_hwsel as hw
from tests.children import environment
from tests.devices.conftest import card, fake_libraries  # noqa: F401
from tests.devices.test_without_torch import install_a_torch_that_must_not_be_imported

HWSEL = [sys.executable, "-m", "torch_hwsel"]


@pytest.fixture(params=["fake", "real"])
def driver(request, tmp_path):
    """Its name in the report, and the variables for a command that is to see it."""
    variables = {"HWSEL_CLAIM_DIR": tmp_path / "claims", "PYTHONDONTWRITEBYTECODE": None}
    if request.param == "real":
        if not (torch.version.cuda and torch.cuda.device_count() == 1):
            pytest.skip("needs one NVIDIA GPU")
        return f"{hw.device_info('cuda:0').name} (cuda)", environment(**variables)
    (tmp_path / "cards").write_text(card())
    install_a_torch_that_must_not_be_imported(tmp_path)  # The real one may be a build that cannot use the card.
    variables |= {"LD_LIBRARY_PATH": request.getfixturevalue("fake_libraries"), "FAKE_CARDS": tmp_path / "cards"}
    env = environment(**variables)
    return f"{hw.device_info('cpu').name} (cpu)", env | {"PYTHONPATH": f"{tmp_path}:{env['PYTHONPATH']}"}


def seconds(command, env):
    start = time.perf_counter()
    subprocess.run(command, env=env, check=True, capture_output=True)
    return time.perf_counter() - start


def mebibytes(run):
    """The medians over three seconds of the resident memory of `hwsel run` alone, and of it with its helpers."""
    own, all_of_them = [], []
    for _ in range(30):
        time.sleep(0.1)
        try:
            family = [p for p in psutil.Process(run.pid).children(recursive=True) if p.name() not in ("sh", "sleep")]
            sizes = [process.memory_info().rss / 2**20 for process in (psutil.Process(run.pid), *family)]
        except psutil.NoSuchProcess:  # A probe has just ended.
            continue
        own.append(sizes[0]), all_of_them.append(sum(sizes))
    return statistics.median(own), statistics.median(all_of_them)


def test_list_and_run(driver, benchmark, request):
    name, env = driver
    is_real = request.node.callspec.params["driver"] == "real"
    commands = {
        "list": ([*HWSEL, "list"], env),
        "torch": ([sys.executable, "-c", "import torch"], environment(PYTHONDONTWRITEBYTECODE=None)),
    }
    commands |= {"smi": (["nvidia-smi"], env)} if is_real and shutil.which("nvidia-smi") else {}
    assert b"cuda:0" in subprocess.run([*HWSEL, "list"], env=env, capture_output=True).stdout
    times = {which: [] for which in commands}
    benchmark.pedantic(lambda: [times[n].append(seconds(*commands[n])) for n in commands], rounds=5, warmup_rounds=1)
    typical = {which: statistics.median(samples[1:]) for which, samples in times.items()}

    job = [*HWSEL, "run", "--idle", "--no-fallback", "--wait", "60", "--", "sh", "-c", "echo started; exec sleep 60"]
    pipes = {"env": env, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(job, **pipes) as running:
        assert running.stdout.readline() == "started\n"
        with subprocess.Popen(job, **pipes) as waiting:
            assert "in the queue" in waiting.stderr.readline()
            waits, runs = mebibytes(waiting), mebibytes(running)
            waiting.terminate()
        running.terminate()

    smi = f", and `nvidia-smi` {typical['smi']:.2f} s" if "smi" in typical else ""
    note = (
        f"On {'the real' if is_real else 'a fake'} NVIDIA driver, `hwsel list` takes {typical['list']:.2f} s, where "
        f'`python -c "import torch"` takes {typical["torch"]:.2f} s{smi}. '
        f"`hwsel run` holds {waits[0]:.0f} MiB while it waits and {runs[0]:.0f} MiB while it runs, "
        f"or with its helper processes {waits[1]:.0f} and {runs[1]:.0f} MiB."
    )
    print(note)
    benchmark.extra_info.update(device=name, note=note)
