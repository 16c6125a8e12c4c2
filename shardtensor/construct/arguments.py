"""Checks of arguments that several public functions take."""

import torch

from shardtensor.errors import UsageError


def require_module(module: object, caller: str) -> None:
    if not isinstance(module, torch.nn.Module):
        raise UsageError(f"{caller}() takes a module, not {type(module).__name__}.")


def require_floating(dtype: object, caller: str) -> None:
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise UsageError(
            f"{caller}() got dtype={dtype!r}. Use a floating dtype, such as torch.bfloat16."
        )
