"""Refusing TorchScript and CUDA graphs, which replay a model's calls without Python.

The ranks check in Python that they agree before data moves, and gathered weights are at a different
address in each call.
"""

import functools
from collections.abc import Callable
from typing import NoReturn

import torch

from shardtensor.errors import UnsupportedError

GRAPH_REMEDY = (
    "A replay would read weights at addresses that sharding has freed. Run the model without CUDA "
    "graphs; torch.compile on each block saves most of the same overhead."
)


def refuse(subject: str, may_trace: Callable[[], bool] = bool) -> None:
    if torch.jit.is_tracing() and not may_trace():
        raise UnsupportedError(
            f"{subject} cannot run under torch.jit.trace, which would not record its gathers. "
            "Trace a plain model, filled from shardtensor.full_state_dict(model)."
        )
    if _capture_test()():
        raise UnsupportedError(f"{subject} cannot be captured in a CUDA graph. {GRAPH_REMEDY}")


def refuse_script() -> NoReturn:
    raise UnsupportedError(
        "A wrapped model cannot go through torch.jit.script, which would leave out its gathers. "
        "Script a plain model, filled from shardtensor.full_state_dict(model)."
    )


@functools.cache
def _capture_test() -> Callable[[], bool]:
    accelerator = torch.accelerator.current_accelerator()
    module = torch.get_device_module(accelerator) if accelerator else None
    if module is None or not hasattr(module, "is_current_stream_capturing"):
        return bool
    return lambda: module.is_initialized() and module.is_current_stream_capturing()
