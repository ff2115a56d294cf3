"""The package as users get it: from a wheel or a git URL, outside the checkout."""

import shutil
import subprocess
import sys
import zipfile

import pytest

from .children import ROOT, environment

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")]

JOB = """
import sys
if sys.argv[1] == "aten":
    sys.modules["triton"] = None
import torch, torch_hwsel as hw, hwsel_kernels
assert all(module.__file__.startswith(sys.argv[2]) for module in (hw, hwsel_kernels))
model, x = hw.nn.Linear(4, 1).to(hw.best_device()), torch.eye(4, device=hw.best_device())
for _ in range(10):
    model.zero_grad()
    (loss := (model(x) - 1).square().mean()).backward()
    torch.optim.SGD(model.parameters(), 0.5).step()
print(hw.kernel_for("linear", x, model.weight), loss.item() < 0.01)
"""


def run(*command, cwd, **variables):
    done = subprocess.run([*map(str, command)], cwd=cwd, env=environment(**variables), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed elsewhere."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    for step in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "."],
    ):
        run("git", *step, cwd=folder)
    return folder


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_the_main_job_with_or_without_triton(source, repository, tmp_path):
    pip, site, requirement = [sys.executable, "-m", "pip"], tmp_path / "site", f"git+{repository.as_uri()}"
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, repository, cwd=tmp_path, PYTHONPATH=None)
        (requirement,) = tmp_path.glob("*.whl")
        names = zipfile.ZipFile(requirement).namelist()
        assert {n.partition("/")[0] for n in names if ".dist-info" not in n} == {
            "torch_hwsel",
            "hwsel_kernels",
            "hwsel_pytest",
        }
        sources = [p for top in ("torch_hwsel", "triton_kernels") for p in (repository / top).rglob("*") if p.is_file()]
        sources += (repository / "torch_hwsel" / "pytest_plugin").glob("*.py")  # It is also `hwsel_pytest`.
        assert sum(".dist-info" not in name for name in names) == len(sources)
    run(*pip, "install", "--no-deps", "--target", site, requirement, cwd=tmp_path, PYTHONPATH=None)
    outside = {"cwd": tmp_path, "PYTHONPATH": site, "HWSEL_DEVICE": "cpu"}
    assert run(sys.executable, "-c", JOB, "aten", site, **outside) == "aten True\n"
    if sys.platform == "linux":
        kernels = {"HWSEL_KERNELS": "triton", "TRITON_INTERPRET": 1}
        assert run(sys.executable, "-c", JOB, "triton", site, **outside, **kernels) == "triton True\n"
    assert run(sys.executable, site / "bin" / "hwsel", "select", **outside) == "cpu\n"
