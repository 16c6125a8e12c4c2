"""The end of a rank, which must not wait for others that may never come.

A launcher stops or restarts a job when it sees a rank exit. A rank that has failed and waits would
keep its error from the user, and the other ranks' devices idle, until a timeout.
"""

import contextlib
import contextvars
import ctypes
import math
import multiprocessing
import sys
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist

from shardtensor import internals

# How long a rank that has failed waits for the others, in case its error is going to be caught.
GRACE_SECONDS = 5.0
# How long a device gets to deliver what was queued when the script ended.
_DELIVERY_SECONDS = 60.0

# Set by whoever has seen the script call `sys.exit()` with a code other than 0.
has_failed = False
# The longest that this thread may wait for another rank, whatever the timeout is.
patience = contextvars.ContextVar("patience", default=math.inf)


@contextlib.contextmanager
def carrying_an_error() -> Iterator[None]:
    """For meeting the other ranks while an exception is on its way to the user."""
    before = patience.set(GRACE_SECONDS)
    try:
        yield
    finally:
        patience.reset(before)


def has_crashed() -> bool:
    """In an exit handler: whether an exception has ended the script. One at a prompt does not."""
    return has_failed or (hasattr(sys, "last_value") and not hasattr(sys, "ps1"))


def fail_at_exit() -> None:
    """From `internals.before_threads_end`: make the exit code 1, once all has been cleaned up.

    Python ignores what an exit handler raises, and `os._exit` here would skip the script's own
    handlers and lose what its files have buffered. So the C library is told to end that way.
    """
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(1), None)
    if multiprocessing.parent_process() is not None:  # if forked, it runs no such handler
        raise SystemExit(1)


def close_default_group() -> None:
    """Close all process groups without the other ranks.

    `destroy_process_group()` would wait for them under NCCL, and a handler cannot tell a rank that
    is done from one that has called `sys.exit(1)` alone.
    """
    if dist.is_initialized():
        if not has_crashed():
            _let_the_device_finish()
        internals.abort_process_groups()


def _let_the_device_finish() -> None:
    """The host runs ahead, so other ranks may still need the collectives that it has queued."""
    accelerator = torch.accelerator.current_accelerator()
    deadline = time.monotonic() + _DELIVERY_SECONDS
    if accelerator and getattr(torch.get_device_module(accelerator), "is_initialized", bool)():
        while not torch.accelerator.current_stream().query() and time.monotonic() < deadline:
            time.sleep(0.01)
