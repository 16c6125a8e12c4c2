"""Real processes that stay alive between tests, on the CPU or on an accelerator."""

import atexit
import contextlib
import functools
import importlib
import inspect
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import tempfile
import time
import traceback
import warnings
from datetime import timedelta
from pathlib import Path
from unittest import mock

import psutil
import pytest
import simulated_device
import torch
import torch.distributed as dist
from simulated_device.collectives import opposite_launches, take_launches

from shardtensor.comm import collectives

# Ranks are forked from one process that has imported these, which takes longer than most tests.
context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["preloaded"])

# The type of device that the tests take for an accelerator. `--device` sets it.
accelerator = "sim"
_BACKENDS = {"cpu": "gloo", "sim": "cpu:gloo,sim:simcl", "cuda": "cpu:gloo,cuda:nccl"}
_MOST_THREADS = 40
_worlds = {}


def start_forking_process():
    """Its imports then run beside pytest's. It would not find `preloaded` on our `sys.path`."""
    paths = filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")])
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(paths)):
        multiprocessing.forkserver.ensure_running()


class RankFailure(AssertionError):
    pass


class World:
    def __init__(self, size, device="cpu", hash_seeds=()):
        """With `hash_seeds`, ranks start afresh and order sets of strings differently."""
        starter = multiprocessing.get_context("spawn") if hash_seeds else context
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            place = rank, size, device, self.folder.name
            process = starter.Process(target=_serve, args=(*place, theirs))
            with mock.patch.dict(
                os.environ, {"PYTHONHASHSEED": str(hash_seeds[rank])} if hash_seeds else {}
            ):
                process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def outcomes(self, function, *args, timeout=240, patience=None, **kwargs):
        """Call a module's function on every rank. Returns "ok", "failed" or "died", and a value.

        The ranks' warnings are raised again here, where pytest's filters and summary see them.
        """
        for pipe in self.pipes:
            pipe.send((function.__module__, function.__name__, args, kwargs))
        results, heard, deadline = {}, {}, time.monotonic() + timeout
        while waiting := [pipe for pipe in self.pipes if pipe not in results]:
            ready = multiprocessing.connection.wait(waiting, max(deadline - time.monotonic(), 0))
            if not ready:
                break
            try:
                *results[ready[0]], warned = ready[0].recv()
                heard.update(dict.fromkeys(warned))
            except (EOFError, ConnectionError):
                results[ready[0]] = "died", None, []
            if patience is not None and results[ready[0]][0] != "ok":
                deadline = min(deadline, time.monotonic() + patience)
        for warning in heard:
            warnings.warn_explicit(*warning)
        replies = [results.get(pipe, ("hung", None, [])) for pipe in self.pipes]
        if all(status == "ok" for status, _, _ in replies):
            for race in opposite_launches([launches for _, _, launches in replies]):
                return [("failed", f"a race between communicators: {race}")] * len(replies)
        return [(status, value) for status, value, _ in replies]

    def close(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()
        self.folder.cleanup()


def run(size, function, *args, on="cpu", **kwargs):
    """Call `function` on each rank of a lasting world, and return the ranks' results.

    Ranks that are `on` an accelerator have one each, and a backend for it.
    """
    if (size, on) not in _worlds:
        _worlds[size, on] = World(size, on)
    outcomes = _worlds[size, on].outcomes(function, *args, patience=2, **kwargs)
    if any(status != "ok" for status, _ in outcomes):
        _worlds.pop((size, on)).close()  # its ranks may be out of step
        reports = {
            value or status: rank for rank, (status, value) in enumerate(outcomes) if status != "ok"
        }
        raise RankFailure("\n".join(f"rank {rank}: {report}" for report, rank in reports.items()))
    return [value for _, value in outcomes]


def run_doomed(size, function, *args, on="cpu", hash_seeds=(), **kwargs):
    """Call `function` in a world of its own, which it may break. Returns each rank's outcome."""
    world = World(size, on, hash_seeds)
    try:
        return world.outcomes(function, *args, timeout=240, **kwargs)
    finally:
        world.close()


def run_afresh(size, function, *args, **kwargs):
    """`run` in a world of its own, as for a library that keeps state for the life of a process."""
    outcomes = run_doomed(size, function, *args, patience=5, **kwargs)
    for rank, (status, report) in enumerate(outcomes):
        if status != "ok" and (report or all(other != "failed" for other, _ in outcomes)):
            raise RankFailure(f"rank {rank}: {report or status}")
    return [value for _, value in outcomes]


def on_ranks(*sizes):
    """Make a test's body run on every rank, once for each of these world sizes."""
    return _on_worlds([(size, "cpu") for size in sizes])


def on_every_device(*sizes):
    """`on_ranks`, and then the last size again with an accelerator as the default device."""
    worlds = [*((size, "cpu") for size in sizes), (sizes[-1], accelerator)]
    return _on_worlds(worlds, is_default_device=True)


def on_accelerators(*sizes):
    """`on_ranks` with an accelerator for each rank. The body gets its type as `device`."""
    return _on_worlds([(size, accelerator) for size in sizes])


def _on_worlds(worlds, is_default_device=False):
    def decorate(body):
        parameters = dict(inspect.signature(body).parameters)
        takes_device = parameters.pop("device", None) is not None

        @functools.wraps(body)
        def test(world, **kwargs):
            size, device = world
            kwargs |= {"device": device} if takes_device else {}
            default = device if is_default_device else "cpu"
            run(size, _call_body, body.__module__, body.__name__, default, kwargs, on=device)

        world = inspect.Parameter("world", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        test.__signature__ = inspect.Signature([world, *parameters.values()])
        test.body = body
        names = [f"{size}-{device}".removesuffix("-cpu") for size, device in worlds]
        return pytest.mark.parametrize("world", worlds, ids=names)(test)

    return decorate


def default_device(device):
    return contextlib.nullcontext() if device == "cpu" else torch.device(device)


def _call_body(module, name, device, kwargs):
    with default_device(device):
        getattr(importlib.import_module(module), name).body(**kwargs)


def prepare_device(device):
    """Make a type of device usable in this process."""
    # A wrong slice would otherwise only be slow.
    warnings.filterwarnings("error", "shardtensor cannot reproduce a slice")
    if device == "sim":
        simulated_device.install()
        warnings.filterwarnings("ignore", "shardtensor cannot reproduce a slice .* on sim")
    elif device == "cuda":  # NCCL refuses two ranks on one card of one host
        host = f"process{os.getpid()}"
        os.environ.update(NCCL_HOSTID=host, NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")


def _serve(rank, size, device, folder, pipe):
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size)
    )
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1", TQDM_DISABLE="1")
    torch.set_num_threads(1)
    prepare_device(device)
    if device != "cpu":
        # Not the first device, where code that has lost the index would land.
        module = torch.get_device_module(device)
        module.set_device((rank + 1) % module.device_count())
        # Scaled to the tests' tensors, so that those travel in each of the ways that large ones do.
        collectives.SMALL_NUMEL, collectives.MOST_PADDING = 20, 16
    address, limit = Path(folder, "store").as_uri(), timedelta(seconds=120)
    dist.init_process_group(_BACKENDS[device], address, limit, size, rank)
    while True:
        module, name, args, kwargs = pipe.recv()
        with warnings.catch_warnings(record=True) as caught:
            try:
                function = getattr(importlib.import_module(module), name)
                torch.manual_seed(0)
                torch.autograd.set_multithreading_enabled(True)  # a mixture of devices turns it off
                result = function(*args, **kwargs)
                simulated_device.require_no_races()
                pipe.send(("ok", result, take_launches(), _portable(caught)))
            except BaseException:
                pipe.send(("failed", traceback.format_exc(), take_launches(), _portable(caught)))


def _portable(caught):
    """Arguments for `warn_explicit`. A built-in category needs no import where it arrives."""

    def built_in(category):
        return next(base for base in category.__mro__ if base.__module__ == "builtins")

    return [(str(w.message), built_in(w.category), w.filename, w.lineno) for w in caught]


def close_crowded_worlds():
    """Each gloo group that a test leaves behind has a thread that wakes 100 times a second."""
    for key, world in list(_worlds.items()):
        if psutil.Process(world.processes[0].pid).num_threads() > _MOST_THREADS:
            _worlds.pop(key).close()


@atexit.register
def close_worlds():
    while _worlds:
        _worlds.popitem()[1].close()
