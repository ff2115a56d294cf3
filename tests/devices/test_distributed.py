import concurrent.futures
import socket

import pytest
import torch

import torch_hwsel as hw
from torch_hwsel.devices.launch import distributed
from torch_hwsel.devices.policy import ranks

from ..children import python
from .conftest import card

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


# What each launcher gives rank {n} of a job of {size} on one machine, as its manual or its source has it.
LAUNCHED = {
    "torchrun": "RANK={n} LOCAL_RANK={n} WORLD_SIZE={size} LOCAL_WORLD_SIZE={size}",
    "horovodrun": "HOROVOD_RANK={n} HOROVOD_LOCAL_RANK={n} HOROVOD_SIZE={size} HOROVOD_LOCAL_SIZE={size}",
    "Open MPI": "OMPI_COMM_WORLD_RANK={n} OMPI_COMM_WORLD_LOCAL_RANK={n} OMPI_COMM_WORLD_SIZE={size} "
    "OMPI_COMM_WORLD_LOCAL_SIZE={size}",
    "mpirun_rsh": "MV2_COMM_WORLD_RANK={n} MV2_COMM_WORLD_LOCAL_RANK={n} MV2_COMM_WORLD_SIZE={size} "
    "MV2_COMM_WORLD_LOCAL_SIZE={size}",
    "Hydra": "PMI_RANK={n} MPI_LOCALRANKID={n} PMI_SIZE={size} MPI_LOCALNRANKS={size}",
    "jsrun": "JSM_NAMESPACE_RANK={n} JSM_NAMESPACE_LOCAL_RANK={n} JSM_NAMESPACE_SIZE={size} "
    "JSM_NAMESPACE_LOCAL_SIZE={size}",
    "PALS": "PALS_RANKID={n} PALS_LOCAL_RANKID={n} PALS_LOCAL_SIZE={size}",
    "PALS with Cray's PMI": "PALS_RANKID={n} PALS_LOCAL_RANKID={n} PALS_LOCAL_SIZE={size} PMI_RANK={n} PMI_SIZE={size}",
    "Flux": "FLUX_TASK_RANK={n} FLUX_TASK_LOCAL_ID={n} FLUX_JOB_SIZE={size} FLUX_JOB_NNODES=1 "
    "SLURM_LOCALID=0 SLURM_STEP_NUM_TASKS=1",
    "srun": "SLURM_PROCID={n} SLURM_LOCALID={n} SLURM_STEP_NUM_TASKS={size} SLURM_STEP_TASKS_PER_NODE={size}",
}


def launched(name, n, size):
    return dict(pair.split("=") for pair in LAUNCHED[name].format(n=n, size=size).split())


@pytest.fixture
def joins(nvidia, monkeypatch):
    """Returns a function that gives the card, address, rank and size with which a rank would start its group."""
    nvidia(card(), card(busy=90), card())
    seen = []
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda *args, **kwargs: seen.append((args, kwargs)))

    def join(env):
        hw.release()
        with monkeypatch.context() as patch:
            for name, value in env.items():
                patch.setenv(name, str(value))
            device = hw.init_distributed(backend="gloo")
        (_, address), options = seen.pop()
        return device.index, address, options["rank"], options["world_size"]

    return join


@pytest.mark.parametrize("name", LAUNCHED)
def test_each_launchers_ranks_spread_over_the_cards_and_meet(name, joins):
    assert [joins(launched(name, n, 3)) for n in range(3)] == [(n, "tcp://127.0.0.1:29500", n, 3) for n in range(3)]
    assert LAUNCHED.keys() >= ranks.LAUNCHERS.keys() - {"sbatch"}


def test_pals_on_several_machines_counts_them_or_asks(joins, tmp_path):
    (hosts := tmp_path / "hosts").write_text("x1\nx1\nx2\nx2\n")
    first, last = (launched("PALS", 1, 3) | {"PALS_RANKID": rank, "MASTER_PORT": 5} for rank in (1, 4))
    assert joins(first | {"PBS_NODEFILE": hosts}) == (1, "tcp://x1:5", 1, 6)
    assert joins(last | {"PBS_NODEFILE": hosts}) == (1, "tcp://x1:5", 4, 6)
    assert joins(last | {"WORLD_SIZE": 5, "MASTER_ADDR": "x9"}) == (1, "tcp://x9:5", 4, 5)
    with pytest.raises(ValueError, match="set WORLD_SIZE"):
        joins(last)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Hydra", "PALS"])
def test_two_ranks_really_meet(name):
    shared = {"MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}

    def rank(number):
        return python("-c", SUM, timeout=120, **shared, **launched(name, number, 2)).stdout

    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert list(pool.map(rank, (0, 1))) == ["3.0\n", "3.0\n"]


@pytest.mark.parametrize("setup", ["", "import torch; del torch.distributed.HashStore"], ids=["here", "as on Windows"])
def test_without_a_launcher_the_group_has_one_rank(setup):
    assert python("-c", setup + SUM, GLOO_SOCKET_IFNAME="lo").stdout == "1.0\n"


# A finalizer holds one of Gloo's threads back until the script ends, as a busy machine may.
LATE_THREAD = """
import atexit, queue, threading, time, weakref
import torch, torch_hwsel as hw
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2, device=hw.init_distributed(prefer="cpu")))
freed_by_gloo, ending = queue.SimpleQueue(), threading.Event()
atexit.register(ending.set)

def linger():
    freed_by_gloo.put(is_gloo := threading.current_thread() is not threading.main_thread())
    if is_gloo:
        ending.wait()
        time.sleep(0.01)
        print("freed")

while True:
    weakref.finalize(x := torch.ones(1000), linger).atexit = False
    torch.distributed.all_reduce(x, async_op=True)
    del x
    if freed_by_gloo.get():
        break
"""


@pytest.mark.slow
@pytest.mark.parametrize("end", ["", "torch.distributed.destroy_process_group()"], ids=["left", "destroyed"])
def test_a_rank_exits_cleanly_while_gloo_frees_its_last_tensors(end):
    assert python("-c", LATE_THREAD + end, timeout=120, GLOO_SOCKET_IFNAME="lo").stdout == "freed\n"


def test_where_rank_zero_listens():
    place = ranks.Place(0, 16, ranks.LAUNCHERS["srun"])
    for nodes, host in (("gpu[03-06,09],x1", "gpu03"), ("a1,b[2-3]", "a1"), ("r[1-2]n[7,9]", "r1n7")):
        assert distributed._rendezvous({"SLURM_STEP_NODELIST": nodes, "MASTER_PORT": "5"}, place) == f"tcp://{host}:5"
    with pytest.raises(ValueError, match="MASTER_ADDR"):
        distributed._rendezvous({}, place)


def test_mpi_ranks_on_two_slurm_nodes_agree_on_where_to_meet():
    """mpirun starts the second node's ranks through srun, and its own node's directly."""
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "gpu[03-04]", "OMPI_COMM_WORLD_LOCAL_SIZE": "1"}
    step = {"SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": "gpu04", "SLURM_STEP_NUM_TASKS": "1"}
    first, second = (
        distributed._rendezvous(env, ranks.Place(0, 2, ranks.LAUNCHERS["Open MPI"])) for env in (job, job | step)
    )
    assert first == second and "gpu03" in first
