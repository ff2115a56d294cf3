"""This process's place in a distributed job, from its launcher's variables."""

from collections.abc import Mapping
from typing import NamedTuple


class Launcher(NamedTuple):
    local_rank: str
    world_size: str
    rank: str
    local_size: str


SLURM_STEP = Launcher("SLURM_LOCALID", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_STEP_TASKS_PER_NODE")
_SLURM_JOB = Launcher("SLURM_LOCALID", "SLURM_NTASKS", "SLURM_PROCID", "SLURM_TASKS_PER_NODE")
# In order of precedence: torchrun inside a Slurm task is a torchrun job.
LAUNCHERS = (
    Launcher("LOCAL_RANK", "WORLD_SIZE", "RANK", "LOCAL_WORLD_SIZE"),
    Launcher(*(f"OMPI_COMM_WORLD_{name}" for name in ("LOCAL_RANK", "SIZE", "RANK", "LOCAL_SIZE"))),
    Launcher("MPI_LOCALRANKID", "PMI_SIZE", "PMI_RANK", "MPI_LOCALNRANKS"),
    SLURM_STEP,
    _SLURM_JOB,
)


class Place(NamedTuple):
    local_rank: int
    world_size: int
    launcher: Launcher


def number(env: Mapping[str, str], name: str) -> int:
    text = env.get(name, "").strip()
    if not (text.isascii() and text.isdigit()):
        raise ValueError(f"{name} is {env.get(name)!r:.40}, but a distributed job needs a whole number there")
    return int(text)


def place(env: Mapping[str, str]) -> Place | None:
    """None outside a launcher."""
    for launcher in LAUNCHERS:
        if env.get(launcher.local_rank, "").strip() and env.get(launcher.world_size, "").strip():
            found = Place(number(env, launcher.local_rank), number(env, launcher.world_size), launcher)
            # A batch script is one process, though it is told that it is task 0 of all that its job may start.
            return None if launcher is _SLURM_JOB and not found.local_rank else found
    return None
