"""This process's place in a distributed job, from its launcher's variables."""

from collections.abc import Mapping
from typing import NamedTuple


class Launcher(NamedTuple):
    """The names of its variables. An empty name means that it sets no such variable."""

    local_rank: str
    world_size: str
    rank: str
    local_size: str
    job: tuple[str, ...] = ()  # Together they tell one job from another, and are the same for all of its ranks.
    nodes: str = ""  # how many machines the job has


def _prefixed(prefix: str, *job: str) -> Launcher:
    return Launcher(f"{prefix}_LOCAL_RANK", f"{prefix}_SIZE", f"{prefix}_RANK", f"{prefix}_LOCAL_SIZE", job)


_STEP = ("SLURM_JOB_ID", "SLURM_STEP_ID")
# In order of precedence: torchrun inside a Slurm task is a torchrun job.
LAUNCHERS = {
    "torchrun": Launcher("LOCAL_RANK", "WORLD_SIZE", "RANK", "LOCAL_WORLD_SIZE", ("SLURM_JOB_ID",)),
    "horovodrun": _prefixed("HOROVOD", "HOROVOD_GLOO_RENDEZVOUS_PORT"),
    "Open MPI": _prefixed("OMPI_COMM_WORLD", "SLURM_JOB_ID", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"),
    "mpirun_rsh": _prefixed("MV2_COMM_WORLD", "MPIRUN_ID"),
    "Hydra": Launcher("MPI_LOCALRANKID", "PMI_SIZE", "PMI_RANK", "MPI_LOCALNRANKS", ("SLURM_JOB_ID",)),
    "jsrun": _prefixed("JSM_NAMESPACE", "PMIX_NAMESPACE"),
    "PALS": Launcher("PALS_LOCAL_RANKID", "PMI_SIZE", "PALS_RANKID", "PALS_LOCAL_SIZE", ("PALS_APID",)),
    "Flux": Launcher("FLUX_TASK_LOCAL_ID", "FLUX_JOB_SIZE", "FLUX_TASK_RANK", "", ("FLUX_JOB_ID",), "FLUX_JOB_NNODES"),
    "srun": Launcher("SLURM_LOCALID", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_STEP_TASKS_PER_NODE", _STEP),
    "sbatch": Launcher("SLURM_LOCALID", "SLURM_NTASKS", "SLURM_PROCID", "SLURM_TASKS_PER_NODE", _STEP),
}
# All that `place` reads.
VARIABLES = {name for launcher in LAUNCHERS.values() for name in launcher[:2]} | {"PALS_RANKID", "PALS_LOCAL_SIZE"}


class Place(NamedTuple):
    local_rank: int
    world_size: int
    launcher: Launcher
    is_lower_bound: bool = False  # whether the job may have more ranks than that, on other machines


def number(env: Mapping[str, str], name: str) -> int:
    text = env.get(name, "").strip()
    if not (text.isascii() and text.isdigit()):
        raise ValueError(f"{name} is {env.get(name)!r:.40}, but a distributed job needs a whole number there")
    return int(text)


def place(env: Mapping[str, str]) -> Place | None:
    """None outside a launcher."""
    given = {name for name in VARIABLES if env.get(name, "").strip()}
    for name, launcher in LAUNCHERS.items():
        if launcher.local_rank not in given:
            continue
        if launcher.world_size in given:
            found = Place(number(env, launcher.local_rank), number(env, launcher.world_size), launcher)
            # A batch script is one process, though it is told that it is task 0 of all that its job may start.
            return None if name == "sbatch" and not found.local_rank else found
        if name == "PALS" and launcher.local_size in given:  # With PMIx, it does not tell the number of ranks.
            local_rank = number(env, launcher.local_rank)
            if "WORLD_SIZE" in given:
                return Place(local_rank, number(env, "WORLD_SIZE"), launcher)
            least = max(number(env, launcher.local_size), number(env, launcher.rank) + 1)
            return Place(local_rank, least, launcher, is_lower_bound=True)
    return None
