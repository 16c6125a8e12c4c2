"""Exiting without waiting for ranks that may never come.

A launcher stops or restarts a job when it sees a rank exit. A rank that has failed and waits would
hide its error from the user, and leave the other ranks' devices idle, until a timeout.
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

# Set by `shardtensor run` when the script calls `sys.exit()` with a code other than 0.
has_failed = False
# The longest that this thread may wait for another rank, whatever the timeout is.
patience = contextvars.ContextVar("patience", default=math.inf)


@contextlib.contextmanager
def carrying_an_error() -> Iterator[None]:
    """Limit waits for other ranks to `GRACE_SECONDS`, while an exception is propagating."""
    before = patience.set(GRACE_SECONDS)
    try:
        yield
    finally:
        patience.reset(before)


def has_crashed() -> bool:
    """For exit handlers: whether the script has failed. An exception at a prompt does not count."""
    return has_failed or (hasattr(sys, "last_value") and not hasattr(sys, "ps1"))


def fail_at_exit() -> None:
    """Make the exit code 1, after all cleanup. Call this from `internals.before_threads_end`.

    Python ignores what an exit handler raises, and `os._exit` here would skip the script's own
    handlers and lose what its files have buffered. So `_exit(1)` is registered with the C library.
    """
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(1), None)
    if multiprocessing.parent_process() is not None:  # a forked child skips C's exit handlers
        raise SystemExit(1)


def close_default_group() -> None:
    """Close all process groups without waiting for the other ranks.

    `destroy_process_group()` would wait for them under NCCL, and an exit handler cannot tell a rank
    that is done from one that has called `sys.exit(1)` alone.
    """
    if dist.is_initialized():
        if not has_crashed():
            _let_the_device_finish()
        internals.abort_process_groups()


def _let_the_device_finish() -> None:
    """Wait for the current stream: other ranks may still need the collectives queued on it."""
    accelerator = torch.accelerator.current_accelerator()
    deadline = time.monotonic() + _DELIVERY_SECONDS
    if accelerator and getattr(torch.get_device_module(accelerator), "is_initialized", bool)():
        while not torch.accelerator.current_stream().query() and time.monotonic() < deadline:
            time.sleep(0.01)
