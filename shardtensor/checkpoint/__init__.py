"""`save()`, `async_save()` and `load()`, in the format of `torch.distributed.checkpoint`.

`torch.distributed.checkpoint` takes seconds to import, so each function imports its implementation
when it is first called.
"""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from torch import nn
from torch.optim import Optimizer

from shardtensor.checkpoint.locations import Folder, PathLike
from shardtensor.construct.arguments import stages_of
from shardtensor.errors import UsageError

Model = nn.Module | Sequence[nn.Module]
Optimizers = Optimizer | Sequence[Optimizer] | None


def save(model: Model, path: PathLike, *, optimizer: Optimizers = None, extra: Any = None) -> None:
    """Write a checkpoint to a folder or URL. All ranks call this.

    Once it returns, `load()` gives back equal state. If it fails or is killed, the folder still
    holds any checkpoint that it held before, or the complete new one.

    `model` may be a list of this rank's pipeline stages. `extra` is saved from rank 0. It may hold
    numpy values and whatever `torch.load(weights_only=True)` accepts, but no DTensor.
    """
    from shardtensor.checkpoint import saving

    saving.save(*_checked("save", model, path, optimizer), extra)


def async_save(
    model: Model, path: PathLike, *, optimizer: Optimizers = None, extra: Any = None
) -> Future[None]:
    """`save()` in the background. Returns once this rank's values are copied to the host.

    If any rank fails to write, the future raises on every rank. The next save or load waits for
    this one to finish, and so does the exit of the process.
    """
    from shardtensor.checkpoint import saving

    return saving.async_save(*_checked("async_save", model, path, optimizer), extra)


def load(model: Model, path: PathLike, *, optimizer: Optimizers = None, strict: bool = True) -> Any:
    """Fill a model and optimizers from a checkpoint, and return its `extra`. All ranks call this.

    The checkpoint may have been saved by any number of ranks, in any layout. If `optimizer` is
    given and the number of ranks is the same, each rank's random generators are restored too. With
    `strict=False`, keys that are missing or unexpected are skipped with a warning.

    Raises `CheckpointNotFoundError` only if there is no checkpoint at all. A damaged checkpoint
    raises `CheckpointError`.
    """
    from shardtensor.checkpoint import loading

    return loading.load(*_checked("load", model, path, optimizer), strict)


def _checked(
    caller: str, model: Any, path: Any, optimizer: Any
) -> tuple[list[nn.Module], Folder, list[Optimizer]]:
    stages = stages_of(model, f"The first argument of {caller}()")
    listed = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    optimizers = [] if optimizer is None else list(listed)
    for entry in optimizers:
        if not isinstance(entry, Optimizer):
            raise UsageError(
                "optimizer must be a torch.optim.Optimizer or a list of them, not "
                f"{type(entry).__name__}."
            )
    return stages, Folder(path), optimizers
