"""This process's rank and world size, from the environment variables of the job's launcher."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from shardtensor.errors import UsageError

# The variables of torchrun, Open MPI, MVAPICH, MPICH and its relatives, and Slurm. Launchers can
# nest, and the usual inner one comes first: mpirun starts its helpers with srun.
_RANKS = (
    "RANK",
    "OMPI_COMM_WORLD_RANK",
    "MV2_COMM_WORLD_RANK",
    "PMI_RANK",
    "PMIX_RANK",
    "SLURM_PROCID",
)
# Not SLURM_NTASKS, which a batch script also has when it runs one process without srun.
_LAUNCHED = ("OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_LOCAL_RANKS = (
    "LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "PALS_LOCAL_RANKID",
    "SLURM_LOCALID",
)

LIGHTNING_REMEDY = (
    "Under Lightning, build the model in configure_model(), which runs once the ranks have met."
)
_OTHER_WAYS = (
    "Or start the script with torchrun, or call torch.distributed.init_process_group() first. "
    f"{LIGHTNING_REMEDY} If each process is meant to work alone, start it with `torchrun "
    "--standalone`."
)


class _Variable(NamedTuple):
    name: str
    value: int

    def __str__(self) -> str:
        return f"{self.name}={self.value}"


def local_rank() -> int:
    """Which of the ranks on its host this one is."""
    found = _first_set(_LOCAL_RANKS)
    return found.value if found else 0


def rank_and_size() -> tuple[int, int]:
    """The rank and world size. Raises if there are other ranks, and no way to find them."""
    rank, launched = _first_set(_RANKS), _first_set(_LAUNCHED)
    size = _first_set(["WORLD_SIZE"]) or launched
    if rank and rank.name == "RANK" and size and launched and launched.value > 1:
        _require_inner(rank, size, launched)
    if (not rank or rank.value == 0) and (not size or size.value == 1) and _fits(size, launched):
        return 0, 1
    if not (rank and size and rank.value < size.value and _fits(size, launched)):
        seen = ", ".join(map(str, dict.fromkeys(filter(None, (rank, size, launched)))))
        raise UsageError(
            f"This process is one of several ({seen}), but its variables do not say which of how "
            f"many. Set RANK and WORLD_SIZE in each. {_OTHER_WAYS}"
        )
    if not (os.getenv("MASTER_ADDR") and os.getenv("MASTER_PORT")):
        raise UsageError(
            f"This process is one of several ({rank}, {size}), and cannot find the others. Set "
            "MASTER_ADDR to the host of rank 0 and MASTER_PORT to a free port there, the same for "
            f"all ranks. {_OTHER_WAYS}"
        )
    return rank.value, size.value


def require_still_single_process() -> None:
    """Raise if `WORLD_SIZE` has grown. Lightning sets it only when it starts the other ranks."""
    if (size := _first_set(["WORLD_SIZE"])) and size.value > 1:
        raise UsageError(
            f"This process has become one of several ({size}) since shardtensor began a world of "
            f"one in it, so it would train alone. Start the other ranks first. {LIGHTNING_REMEDY}"
        )


def export(rank: int, size: int) -> None:
    """Set torchrun's variables, by which libraries such as accelerate detect a distributed job."""
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
    if found := _first_set(_LOCAL_RANKS):
        os.environ["LOCAL_RANK"] = str(found.value)


def _require_inner(rank: _Variable, size: _Variable, launched: _Variable) -> None:
    """Raise unless `RANK` was set inside the task that mpirun or srun has started.

    If it was set outside, as for a Kubernetes pod, then all of the tasks have inherited one value.
    """
    task = _first_set(_RANKS[1:])
    ranks_of_task = max(size.value // launched.value, 1)
    if size.value % launched.value == 0 and task and rank.value // ranks_of_task == task.value:
        return
    # Scripts under srun may set RANK themselves, for uneven hosts or a sweep. srun also sets PMI_*.
    is_srun = str(launched.value) == os.getenv("SLURM_STEP_NUM_TASKS")
    is_srun = is_srun and launched.name.startswith(("SLURM", "PMI"))
    if os.getenv("TORCHELASTIC_RUN_ID") or (is_srun and size.value != launched.value):
        return
    raise UsageError(
        f"Two launchers disagree on this process's place: one says {rank}, {size}, and the other "
        f"{task}, {launched}. To train in the job of the second, unset RANK, WORLD_SIZE and "
        f"LOCAL_RANK before you start it. If the first is right, unset {launched.name}. If each "
        "process is meant to work alone, start it with `torchrun --standalone`."
    )


def _fits(size: _Variable | None, launched: _Variable | None) -> bool:
    """Whether the world size suits the rank. Without `RANK`, it must be the launcher's count."""
    started = launched.value if launched else 1
    return bool(os.getenv("RANK")) or size is None or size.value == started


def _first_set(names: Sequence[str]) -> _Variable | None:
    name = next(filter(os.getenv, names), None)
    if name is None:
        return None
    if not (text := os.environ[name].strip()).isdecimal():
        # Torch's older launcher and the Trainer write -1 for a process that is not distributed.
        if text == "-1":
            return _first_set(names[names.index(name) + 1 :])
        raise UsageError(f"{name} is {text!r}. Set it to a whole number, or unset it.")
    return _Variable(name, int(text))
