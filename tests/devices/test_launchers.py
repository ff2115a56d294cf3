"""Real launchers: a one-node Slurm and Open MPI, on loopback, over two fake cards of which the first is busy."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from ..children import environment, needs
from .conftest import CUDA_BUILD, card
from .lab import until
from .test_distributed import free_port

pytestmark = pytest.mark.slow

# Each rank reports the card that it would take, then meets the others on the CPU.
JOB = """
import datetime, json, os, sys
chosen = hw.explain().chosen.index
total = torch.ones(1, device=hw.init_distributed(prefer="cpu", timeout=datetime.timedelta(seconds=90)))
torch.distributed.all_reduce(total)
with open(sys.argv[1], "a") as report:
    report.write(json.dumps([torch.distributed.get_rank(), int(total), chosen]) + "\\n")
torch.distributed.destroy_process_group()
"""
ALONE_ON_THE_IDLE_CARD, A_CARD_EACH = [[0, 1, 1]], [[0, 2, 0], [1, 2, 1]]
CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
NodeName=localhost NodeHostname={host} NodeAddr=127.0.0.1 CPUs=2 State=UNKNOWN
PartitionName=all Nodes=ALL Default=YES State=UP
"""


@pytest.fixture(scope="module")
def slurm():
    """The path of the cluster's configuration."""
    needs(os.getuid() == 0 and all(map(shutil.which, ("slurmctld", "slurmd", "munged", "srun"))), "Slurm, and root")
    with tempfile.TemporaryDirectory(dir="/tmp") as name, open(Path(name, "log"), "w") as log:
        (folder := Path(name)).chmod(0o755)
        (folder / "key").write_bytes(os.urandom(64))
        (folder / "key").chmod(0o600)
        host = socket.gethostname().partition(".")[0]
        (folder / "conf").write_text(CONFIGURATION.format(host=host, ports=[free_port(), free_port()], folder=folder))
        env, daemons = environment(SLURM_CONF=folder / "conf"), []

        def start(*command):
            daemons.append(subprocess.Popen(command, env=env, cwd=folder, stdout=log, stderr=log))

        def is_up():
            assert all(daemon.poll() is None for daemon in daemons), (folder / "log").read_text()
            return subprocess.run(["sinfo", "-ho%T"], env=env, capture_output=True).stdout == b"idle\n"

        try:
            files = [f"--{kind}-file={folder}/{kind}" for kind in ("key", "pid", "log", "seed")]
            start("munged", "--foreground", f"--socket={folder}/munge.socket", "--origin=127.0.0.1", *files)
            until((folder / "munge.socket").exists)
            start("slurmctld", "-D")
            start("slurmd", "-D", "-N", "localhost")
            until(is_up)
            yield folder / "conf"
        finally:
            if len(daemons) == 3:
                subprocess.run(["scancel", "--partition=all"], env=env, timeout=60)
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait(60)


@pytest.fixture
def launch(nvidia, tmp_path):
    """Runs a command, in which `{job}` is the script. Returns each rank's number, world size and card."""
    nvidia(card(busy=90), card())
    (tmp_path / "job.py").write_text(CUDA_BUILD + JOB)
    (report := tmp_path / "report").touch()

    def run(command, ranks, **variables):
        line = command.format(python=sys.executable, job=f"{tmp_path}/job.py {report}")
        env = environment(GLOO_SOCKET_IFNAME="lo", **variables)
        done = subprocess.run(line, shell=True, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=200)
        assert done.returncode == 0, done.stderr
        until(lambda: report.read_text().count("\n") == ranks, 200)  # sbatch does not wait
        return sorted(map(json.loads, report.read_text().splitlines()))

    return run


MPIRUN = "mpirun --allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo -n 2 {python} {job}"
TORCHRUN = "{python} -m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port $PORT {job}"


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("srun -n 2 {python} {job}", A_CARD_EACH),
        ("sbatch -n 2 --wrap '{python} {job}'", ALONE_ON_THE_IDLE_CARD),
        ("sbatch -n 2 --wrap 'srun {python} {job}'", A_CARD_EACH),
        (f"sbatch -n 1 -c 2 --wrap 'srun {TORCHRUN}'", A_CARD_EACH),
    ],
    ids=["srun", "sbatch", "srun in sbatch", "torchrun in a job"],
)
def test_slurm(command, expected, slurm, launch):
    assert launch(command, len(expected), SLURM_CONF=slurm, PORT=free_port()) == expected


def test_open_mpi(launch):
    needs(shutil.which("orterun") or shutil.which("prterun"), "Open MPI")
    assert launch(MPIRUN, 2) == A_CARD_EACH
