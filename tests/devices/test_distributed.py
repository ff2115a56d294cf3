import concurrent.futures
import socket

import pytest

from torch_hwsel.devices.launch import distributed
from torch_hwsel.devices.policy import ranks

from ..children import python

SUM = """
import torch, torch_hwsel as hw
x = torch.ones(1, device=hw.init_distributed(prefer="cpu")) + torch.distributed.get_rank()
torch.distributed.all_reduce(x)
print(x.item())
torch.distributed.destroy_process_group()
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def torchrun(processes, **variables):
    flags = [f"--nproc-per-node={processes}", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return python("-m", "torch.distributed.run", *flags, "examples/ddp.py", **variables).stdout


@pytest.mark.slow
def test_the_ddp_example_on_two_gloo_ranks():
    assert "2 ranks over gloo; their weights are identical" in torchrun(2, HWSEL_DEVICE="cpu", GLOO_SOCKET_IFNAME="lo")


@pytest.mark.gpu
def test_the_ddp_example_on_nccl():
    assert "over nccl; their weights are identical" in torchrun(1, NCCL_SOCKET_IFNAME="lo")


@pytest.mark.slow
def test_two_ranks_meet_from_mpichs_variables():
    launcher = ranks.LAUNCHERS[2]
    shared = {"MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}

    def rank(number):
        return python(
            "-c", SUM, timeout=120, **shared, **dict(zip(launcher, (number, 2, number, 2), strict=True))
        ).stdout

    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert list(pool.map(rank, (0, 1))) == ["3.0\n", "3.0\n"]


@pytest.mark.parametrize("setup", ["", "import torch; del torch.distributed.HashStore"], ids=["here", "as on Windows"])
def test_without_a_launcher_the_group_has_one_rank(setup):
    assert python("-c", setup + SUM, GLOO_SOCKET_IFNAME="lo").stdout == "1.0\n"


def test_where_rank_zero_listens():
    place = ranks.Place(0, 16, ranks.LAUNCHERS[3])
    for nodes, host in (("gpu[03-06,09],x1", "gpu03"), ("a1,b[2-3]", "a1"), ("r[1-2]n[7,9]", "r1n7")):
        assert distributed._rendezvous({"SLURM_STEP_NODELIST": nodes, "MASTER_PORT": "5"}, place) == f"tcp://{host}:5"
    with pytest.raises(ValueError, match="MASTER_ADDR"):
        distributed._rendezvous({}, place)


def test_mpi_ranks_on_two_slurm_nodes_agree_on_where_to_meet():
    """mpirun starts the second node's ranks through srun, and its own node's directly."""
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "gpu[03-04]", "OMPI_COMM_WORLD_LOCAL_SIZE": "1"}
    step = {"SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": "gpu04", "SLURM_STEP_NUM_TASKS": "1"}
    first, second = (distributed._rendezvous(env, ranks.Place(0, 2, ranks.LAUNCHERS[1])) for env in (job, job | step))
    assert first == second and "gpu03" in first
