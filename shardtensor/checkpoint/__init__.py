"""`save()`, `async_save()` and `load()`, in the format of `torch.distributed.checkpoint`.

The parts of torch that these need take seconds to import, so each is imported at its first use.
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

    If it returns, `load()` gives back equal state. If not, the checkpoint that was there is whole.
    `model` may be a list of this rank's pipeline stages. `extra` is the first rank's; it may hold
    numpy values and what `torch.load(weights_only=True)` accepts, but no DTensor.
    """
    from shardtensor.checkpoint import saving

    saving.save(*_checked("save", model, path, optimizer), extra)


def async_save(
    model: Model, path: PathLike, *, optimizer: Optimizers = None, extra: Any = None
) -> Future[None]:
    """`save()` in the background. Returns once this rank's values are copied to the host.

    A failure to write reaches every rank through the future. The next save or load waits for this
    one, and so does the end of the process.
    """
    from shardtensor.checkpoint import saving

    return saving.async_save(*_checked("async_save", model, path, optimizer), extra)


def load(model: Model, path: PathLike, *, optimizer: Optimizers = None, strict: bool = True) -> Any:
    """Fill a model and optimizers from a checkpoint, and return its `extra`. All ranks call this.

    Any number of ranks may have saved it, in any layout. With `optimizer`, and the same number of
    ranks, each rank's random generators continue too. With `strict=False`, what only one side has
    is passed over with a warning. Only where there is no checkpoint at all is the error a
    `CheckpointNotFoundError`.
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
