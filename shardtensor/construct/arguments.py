"""Checks of arguments that several public functions take."""

import torch

from shardtensor.errors import UsageError


def require_module(module: object, caller: str) -> None:
    if not isinstance(module, torch.nn.Module):
        raise UsageError(f"{caller}() takes a module, not {type(module).__name__}.")


def stages_of(model: object, argument: str) -> list[torch.nn.Module]:
    """The modules of a module, of a pipeline stage, or of a list of either."""
    listed = model if isinstance(model, list | tuple) else [model]
    stages = [s if isinstance(s, torch.nn.Module) else getattr(s, "submod", None) for s in listed]
    if not all(isinstance(stage, torch.nn.Module) for stage in stages):
        raise UsageError(
            f"{argument} must be a module or a list of pipeline stages, not {model!r:.80}."
        )
    return stages  # type: ignore[return-value]


def require_floating(dtype: object, caller: str) -> None:
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise UsageError(
            f"{caller}() got dtype={dtype!r}. Use a floating dtype, such as torch.bfloat16."
        )
