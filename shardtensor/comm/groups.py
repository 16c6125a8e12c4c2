"""Choosing devices, starting the default process group, and creating our own groups."""

import atexit
import contextlib
import copy
import math
import os
import threading
import weakref
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.constants import default_pg_nccl_timeout, default_pg_timeout

from shardtensor import internals
from shardtensor.comm import handshake, launchers, leaving
from shardtensor.comm.world import Ranks
from shardtensor.errors import RankLostError, UsageError

TIMEOUT_VARIABLE = "SHARDTENSOR_TIMEOUT"
_DEFAULT_TIMEOUT = 1800.0
_CPU = torch.device("cpu")

# Creating a gloo group sets an environment variable, and several threads may create groups.
_making_a_group = threading.RLock()
_presumed_single_worlds: "weakref.WeakSet[Any]" = weakref.WeakSet()
# For each type of device, the index that was last given to `local_device`.
_named_indices: dict[str, int] = {}


def local_device(device: torch.device | str | int) -> torch.device:
    """`device`, with an accelerator's missing index filled in. It becomes the current device."""
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise UsageError(f'{device!r} is not a device. Use one such as "cpu" or "cuda".') from error
    if device.type == "meta":
        raise UsageError("A meta tensor has no values to shard. Use init(lazy=True) instead.")
    if device.type == "cpu":
        return _CPU
    module = getattr(torch, device.type, None)
    if module is None or not module.device_count():
        raise UsageError(f'This machine has no {device.type} device. Use device="cpu".')
    if device.index is None:
        device = torch.device(device.type, _own_index(device.type, module))
    else:
        _named_indices[device.type] = device.index
    module.set_device(device)
    return device


def _own_index(kind: str, module: Any) -> int:
    """The index of the device that the script has chosen, or else that of the local rank.

    A current device of 0 does not count as a choice: any import that initialises CUDA leaves that.
    """
    if module.is_initialized() and (current := module.current_device()):
        return current
    if _named_indices.get(kind) == 0:
        return 0
    bound = dist.group.WORLD.bound_device_id if dist.group.WORLD else None
    return launchers.local_rank() % module.device_count() if bound is None else bound.index


def start_default_group(device: torch.device) -> None:
    """Call `init_process_group` from the launcher's variables, unless the script has called it."""
    if dist.is_initialized():
        return
    rank, size = launchers.rank_and_size()
    store = _fresh_store(rank, size) if size > 1 else dist.HashStore()
    if size > 1:
        launchers.export(rank, size)  # NCCL reads LOCAL_RANK as the group is made
    backend, device_id = default_backend(device), None
    if backend != "gloo" and device.type not in ("cpu", "meta"):
        device_id = local_device(device)
    # Since torch 2.15 NCCL connects at once, which would open a GPU for a job that may use none.
    options = internals.lazy_nccl_options() if "nccl" in backend and not device_id else None
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=size, pg_options=options, device_id=device_id
    )
    atexit.register(leaving.close_default_group)
    if size == 1:
        _presumed_single_worlds.add(dist.group.WORLD)


def is_presumed_single_process() -> bool:
    """Whether we started the default group with one rank because no launcher had set variables."""
    return dist.group.WORLD in _presumed_single_worlds


def _fresh_store(rank: int, size: int) -> dist.Store:
    """The job's store, under a prefix of this restart. See [Note: stale keys] in `handshake.py`."""
    seconds = timeout_seconds(None)
    try:
        store, _, _ = next(
            dist.rendezvous("env://", rank, size, timeout=timedelta(seconds=seconds))
        )
    except dist.DistError as error:
        raise RankLostError(
            f"Rank {rank} cannot join the job's {size} ranks at {os.environ['MASTER_ADDR']}, port "
            f"{os.environ['MASTER_PORT']}: {error}\nCheck MASTER_ADDR, MASTER_PORT and the other "
            f"ranks' logs. They have {seconds:g} s to come; {TIMEOUT_VARIABLE} sets that."
        ) from error
    store.set_timeout(default_pg_timeout)
    return dist.PrefixStore(handshake.fresh_token(store, "world", rank, size, seconds), store)


def default_backend(device: torch.device) -> str:
    """The default group's backends. A CPU model gets the GPU's too, as it may move there later."""
    if device.type in ("cpu", "meta"):
        accelerator = torch.accelerator.current_accelerator()
        count = torch.get_device_module(accelerator).device_count() if accelerator else 0
        # NCCL refuses ranks that share a GPU.
        if accelerator is None or count < int(os.getenv("LOCAL_WORLD_SIZE", "1")):
            return "gloo"
        device = accelerator
    backend = dist.Backend.default_device_backend_map.get(device.type, "gloo")
    is_usable = backend != "gloo" and dist.is_backend_available(backend)
    return f"cpu:gloo,{device.type}:{backend}" if is_usable else "gloo"


def backend_for(like: dist.ProcessGroup, device: torch.device) -> str:
    """The backend that moves tensors on `device`: the user's, or else gloo."""
    backends = dict(pair.split(":") for pair in dist.get_backend_config(like).split(","))
    chosen = backends.get(device.type, "gloo")
    return chosen if device.type != "cpu" or chosen == "fake" else "gloo"


def users_timeout(like: dist.ProcessGroup) -> float | None:
    """The timeout that the user has given a group, if it is not one of torch's defaults."""
    for device in filter(None, (torch.accelerator.current_accelerator(), _CPU)):
        if settings := internals.backend_settings(like, device):
            is_default = settings[0] in (default_pg_timeout, default_pg_nccl_timeout)
            return None if is_default else settings[0].total_seconds()
    return None


def timeout_seconds(users: float | None) -> float:
    """How long a rank waits for the others."""
    text = os.getenv(TIMEOUT_VARIABLE)
    try:
        seconds = float(text) if text else users or _DEFAULT_TIMEOUT
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < 1e9:
        raise UsageError(f"{TIMEOUT_VARIABLE} is {text!r}. Set it to a positive number of seconds.")
    return seconds


def new_group(
    name: str, ranks: Ranks, like: dist.ProcessGroup, device: torch.device, *, lazy: bool
) -> dist.ProcessGroup:
    """Create a group with the settings of the group `like`. Torch destroys it with all others.

    A `lazy` gloo group opens a socket to a rank only when it first sends to or receives from it.
    """
    backend = backend_for(like, device)
    timeout, options = timedelta(seconds=max(timeout_seconds(users_timeout(like)), 60)), None
    if backend != "gloo" and (settings := internals.backend_settings(like, device)):
        timeout, options = settings[0], copy.copy(settings[1])
        if hasattr(options, "split_from"):
            options.split_from = None
        if hasattr(options, "is_high_priority_stream"):  # or a prefetch queues behind the kernels
            options.is_high_priority_stream = True
    # Without this, NCCL takes the GPU of LOCAL_RANK, wherever the weights are.
    bound = device if backend not in ("gloo", "fake") and device.index is not None else None
    with _making_a_group, environment("TORCH_GLOO_LAZY_INIT", str(int(lazy))):
        return internals.new_process_group(name, list(ranks), backend, timeout, options, bound)


def private_gloo_group(store: dist.Store, place: int, size: int, seconds: float) -> Any:
    """A lazy gloo group that is not registered with torch, so it outlasts the default group."""
    with _making_a_group, environment("TORCH_GLOO_LAZY_INIT", "1"):
        return dist.ProcessGroupGloo(store, place, size, timedelta(seconds=max(seconds, 60)))


@contextlib.contextmanager
def environment(name: str, value: str) -> Iterator[None]:
    before = os.getenv(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before
